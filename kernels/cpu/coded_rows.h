// What the products share: a walk over rows that have one key, and the rotation of the other side by that key.
#pragma once

#include <atomic>

#include "levels.h"
#include "nets.h"
#include "products_job.h"

namespace ffbjax {

// Compiled once, in rotation_variant.cc.
extern template bool run<Isa::FFBJAX_VARIANT>(const DrawSigns&, Pool&);
extern template bool run<Isa::FFBJAX_VARIANT>(const Rotate&, Pool&);

namespace {

using Floats = Widest<float>;
constexpr Index kLanes = Floats::lanes;

// Neighbouring rows that have one key. The places after `count` repeat the last row, so that loops need no ends.
struct Stretch {
  static constexpr Index kMost = 64;
  Index first, count;
  const float* roots;
  const std::uint8_t* rows[kMost];
};

// A job is cut into parts, each one matrix with a group of vectors.
class Parts {
 public:
  static constexpr Index kGroup = 128;

  Parts(const Coded& job, const Pool& pool)
      : groups_(ceil_div(job.count, kGroup)),
        count(count_nets(job) * groups_),
        most(min(job.count, kGroup)),
        workers(workers_for(pool, count_nets(job) * job.rows * job.runs * job.length * job.count / 8)) {}

  Index net(Index part) const { return part / groups_; }
  Index first(Index part) const { return part % groups_ * kGroup; }

 private:
  Index groups_;

 public:
  const Index count, most;
  const int workers;
};

// One thread's view of a part. Rotated vectors have each run padded to whole blocks, and in the order of `Levels`.
template <int B>
class Part {
  using S = Floats;
  static constexpr Index kOverread = 128;  // bytes past a row

 public:
  static constexpr int kBlock = 4;  // vectors

  Part(const Coded& job, const Parts& parts, Index part)
      : job(job),
        levels(job.codebook),
        net(parts.net(part)),
        first(parts.first(part)),
        count(min(job.count - first, Parts::kGroup)),
        size(job.runs * job.length),
        run_bytes(ceil_div(job.length * B, 8)),
        row_bytes(job.runs * run_bytes),
        run_pitch(ceil_div(job.length, kBlock * kLanes) * kBlock * kLanes),
        pitch(job.runs * run_pitch),
        slots_(count == 1 ? 1 : ceil_div(count, 4) * 4),
        words_(ceil_div(size, 32) + 1),
        rotated_(1, slots_ * pitch),
        plain_(1, count * size),
        signs_(1, job.rounds * words_),
        last_rows_(1, row_bytes + 2 * kOverread) {
    if (rotated_) clear();
  }

  // Whether there has been memory for everything.
  explicit operator bool() const { return done_ && rotated_ && plain_ && signs_ && last_rows_; }

  // Room for `count` vectors, or if there are several, for a multiple of four.
  float* rotated(Index vector = 0) const { return rotated_[0] + vector * pitch; }

  // Fills `rotated` from the other side.
  void rotate_in(std::uint64_t key) {
    rotate(key, part_of<float>(job, job.other, net, job.count * size) + first * size, false);
    each_vector(
        [](const Partial<S>& some, float* plain, float* own) { S::store(own, Levels<B>::arranged(some.load(plain))); });
  }

  // Adds the inverse rotation of `rotated` to `sums`, and clears it.
  void rotate_out(std::uint64_t key, float* sums) {
    each_vector(
        [](const Partial<S>& some, float* plain, float* own) { some.store(plain, Levels<B>::restored(S::load(own))); });
    rotate(key, plain_[0], true);
    for (Index i = 0; i < count * size; ++i) sums[i] += plain_[0][i];
    clear();
  }

  // Calls work(stretch) on rows `begin` to `end`, after enter(key) and before leave(key) for each key in turn.
  // A row whose scales are zero goes with any key.
  template <class Enter, class Work, class Leave>
  void walk(Index begin, Index end, Enter enter, Work work, Leave leave) {
    const auto* const packed = part_of<std::uint8_t>(job, job.packed, net, job.rows * row_bytes);
    const float* const roots = part_of<float>(job, job.roots, net, job.rows * job.runs);
    const auto* const keys = part_of<std::uint32_t>(job, job.keys, net, job.one_key ? 2 : 2 * job.rows);
    const auto key_of = [&](Index row) {
      std::uint64_t key;
      std::memcpy(&key, keys + 2 * row, 8);
      return key;
    };
    const auto is_zero = [&](Index row) {
      for (Index run = 0; run < job.runs; ++run) {
        if (roots[row * job.runs + run] != 0) return false;
      }
      return true;
    };
    const auto with_key = [&](std::uint64_t key, Index row, Index most) {
      std::uint64_t differences = 0;
      for (Index i = row; !job.one_key && i < row + most; ++i) differences |= key_of(i) ^ key;
      for (Index i = row; differences && i < row + most; ++i) {
        if (key_of(i) != key && !is_zero(i)) return i - row;
      }
      return most;
    };

    // The last rows are read from a copy with room after it.
    const Index safe = max(0, job.rows - ceil_div(kOverread, row_bytes)), copied = (job.rows - safe) * row_bytes;
    std::memset(last_rows_[0] + copied, 0, kOverread);
    std::memcpy(last_rows_[0], packed + safe * row_bytes, copied);
    for (Index row = begin; row < end;) {
      const std::uint64_t key = key_of(job.one_key ? 0 : row);
      enter(key);
      for (Index count; (count = with_key(key, row, min(Stretch::kMost, end - row))); row += count) {
        Stretch stretch;
        stretch.first = row, stretch.count = count, stretch.roots = roots + row * job.runs;
        if (count == Stretch::kMost && row + count <= safe) {
          const std::uint8_t* at = packed + row * row_bytes;
          for (Index i = 0; i < Stretch::kMost; ++i, at += row_bytes) stretch.rows[i] = at;
        } else {
          for (Index i = 0; i < Stretch::kMost; ++i) {
            const Index own = row + min(i, count - 1);
            stretch.rows[i] = own < safe ? packed + own * row_bytes : last_rows_[0] + (own - safe) * row_bytes;
          }
        }
        work(stretch);
      }
      leave(key);
    }
  }

  // Asks for the same place in the next stretch.
  FFBJAX_INLINE void fetch_next(const std::uint8_t* place) const {
    __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(place) + Stretch::kMost * row_bytes), 0, 2);
  }

  const Coded& job;
  const Levels<B> levels;
  const Index net, first, count;  // its matrix, and its group of vectors
  const Index size, run_bytes, row_bytes, run_pitch, pitch;

 private:
  void clear() { std::memset(rotated(), 0, slots_ * pitch * sizeof(float)); }

  void rotate(std::uint64_t key, const float* from, bool inverse) {
    Alone alone;
    std::uint32_t halves[2];
    std::memcpy(halves, &key, 8);
    const Rotation rotation{1, count, job.runs, job.length, signs_[0], job.rounds, words_, 1, nullptr};
    done_ &= run<Isa::FFBJAX_VARIANT>(DrawSigns{halves, signs_[0], 1, job.rounds, words_}, alone) &&
             run<Isa::FFBJAX_VARIANT>(Rotate{rotation, inverse, Type::kFloat32, from, plain_[0]}, alone);
  }

  template <class F>
  void each_vector(F f) {
    for (Index run = 0; run < count * job.runs; ++run) {
      for (Index at = 0; at < job.length; at += kLanes) {
        f(Partial<S>(min(kLanes, job.length - at)), plain_[0] + run * job.length + at,
          rotated() + run * run_pitch + at);
      }
    }
  }

  const Index slots_, words_;
  const Scratch<float> rotated_, plain_;
  const Scratch<std::uint32_t> signs_;
  const Scratch<std::uint8_t> last_rows_;
  bool done_ = true;
};

}  // namespace
}  // namespace ffbjax
