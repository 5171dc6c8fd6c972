// Rounds of sign flips and transforms, on runs of any length.
//
// A *step* flips and transforms one window of each run. The flips ride on the pass that does the stages within
// vectors: it comes first in a rotation, and last in its inverse. The scale comes after all of a step's sums, as
// in the transform, so that tiny inputs are not flushed to zero.
#pragma once

#include <cmath>
#include <limits>

#include "halves.h"
#include "partial.h"
#include "rotation_panels.h"
#include "wht_job.h"

namespace ffbjax {

// Compiled once, in wht_variant.cc.
extern template bool run<Isa::FFBJAX_VARIANT>(const Wht&, Pool&);

namespace {

template <class T>
class Rotator {
  using S = Widest<T>;
  using V = typename S::V;
  static constexpr int W = S::lanes;
  static constexpr Type kType = sizeof(T) == 4 ? Type::kFloat32 : Type::kFloat64;
  static constexpr Index kBlock = kBlockBytes / sizeof(T);
  static constexpr int kLeastFused = 16;          // a whole vector, and whole bytes of signs
  static constexpr Index kLeastTurned = 1 << 17;  // about a second-level cache

 public:
  Rotator(const Rotation& rotation, bool inverse)
      : rotation_(rotation),
        inverse_(inverse),
        length_(rotation.length),
        window_(rotation.factor ? length_ : Index{1} << (63 - __builtin_clzll(length_))),
        scale_(T(1 / std::sqrt(double(window_)))) {}

  // `apply` for numbers of any size. Runs whose sums could overflow are shrunk by a power of two meanwhile.
  bool apply_in_range(const Panel& panel, const T* src, T* dst, const void* next_read, const void* next_written) const {
    const T headroom = T(Index{4} << (64 - __builtin_clzll(length_)));
    const T limit = std::numeric_limits<T>::max() / headroom;
    if (!exceeds(panel.pool, src, panel.count * length_, limit)) return apply(panel, src, dst, next_read, next_written);
    T gains[Panel::kMostRuns];
    for (Index run = 0; run < panel.count; ++run) {
      gains[run] = exceeds(panel.pool, src + run * length_, length_, limit) ? headroom : 1;
    }
    for (Index i = 0; i < panel.count * length_; ++i) dst[i] = src[i] / gains[i / length_];
    const bool done = apply(panel, dst, dst, next_read, next_written);
    for (Index i = 0; i < panel.count * length_; ++i) dst[i] *= gains[i / length_];
    return done;
  }

  // Meanwhile it fetches what the next panel reads and writes. Returns false if it ran out of memory.
  bool apply(const Panel& panel, const T* src, T* dst, const void* next_read, const void* next_written) const {
    const Index rest = length_ - window_;
    if (!rest && !rotation_.factor && rotation_.rounds > 1 && length_ >= kLeastTurned) {
      return turning_rounds(panel.pool, src, dst, panel.bits[0]);  // such a run is a panel of its own
    }
    if (rest && src != dst) {
      in_strips(panel.pool, panel.count * length_,
                [&](Index at, Index size) { std::memcpy(dst + at, src + at, size * sizeof(T)); });
    }
    bool done = true;
    for (Index i = 0; i < rotation_.rounds; ++i, src = dst) {
      const Index bit = (inverse_ ? rotation_.rounds - 1 - i : i) * rotation_.words * 32;
      const T* const ahead = static_cast<const T*>(i == 0 ? next_read : i == 1 ? next_written : nullptr);
      if (rest && inverse_) mix_ends(panel, dst);
      for (int window = 0; window < (rest ? 2 : 1); ++window) {
        const Index at = window == inverse_ ? 0 : rest;
        done &= step(panel, (rest ? dst : src) + at, dst + at, bit + at, ahead ? ahead + at : nullptr);
      }
      if (rest && !inverse_) mix_ends(panel, dst);
    }
    return done;
  }

 private:
  // Whether any of these numbers is larger than `limit`, or is NaN.
  static bool exceeds(Pool& pool, const T* x, Index size, T limit) {
    using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    const auto size_of = [](T number) {
      Word bits;
      std::memcpy(&bits, &number, sizeof bits);
      return Word(bits << 1);
    };
    std::atomic<bool> found{false};
    in_strips(pool, size, [&](Index at, Index count) {
      Word largest = 0;
      for (Index i = at; i < at + count; ++i) largest = size_of(x[i]) > largest ? size_of(x[i]) : largest;
      if (largest > size_of(limit)) found = true;
    });
    return found;
  }

  // The signs of neighbouring vectors, from a given one on.
  class Signs {
    static constexpr int kTop = 8 * sizeof(T) - 1;
    using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    using Words = typename Vector<Word, W>::type;

   public:
    FFBJAX_INLINE Signs(const std::uint32_t* signs, Index bit)
        : bytes_(reinterpret_cast<const std::uint8_t*>(signs) + (bit >> 3)),
          places_((Words)lane_numbers<S>(typename S::Lanes{}) + Word(bit & 7)) {}
    FFBJAX_INLINE V flip(int vector, V x) const {
      std::uint32_t four_bytes;
      std::memcpy(&four_bytes, bytes_ + vector * W / 8, 4);
      const Words word = Words{} + four_bytes, places = places_ + Word(vector * W % 8);
      // The narrowest vectors have no shift by a count for each lane.
      if constexpr (sizeof(V) == 16) return (word & (Words{} + 1) << places) == 0 ? x : -x;
      else return (V)((word << (kTop - places) & Word{1} << kTop) ^ (Words)x);
    }
    FFBJAX_INLINE void skip(int elements) { bytes_ += elements / 8; }

   private:
    const std::uint8_t* bytes_;
    Words places_;
  };

  // Sums and differences of the elements that only the first window holds, and those that only the last does.
  void mix_ends(const Panel& panel, T* data) const {
    for (Index run = 0; run < panel.count; ++run, data += length_) {
      in_strips(panel.pool, length_ - window_, [&](Index at, Index size) {
        T* __restrict const first = data + at;
        T* __restrict const last = data + at + window_;
        for (Index i = 0; i < size; ++i) {
          const T a = first[i], b = last[i];
          first[i] = (a + b) * T(M_SQRT1_2), last[i] = (a - b) * T(M_SQRT1_2);
        }
      });
    }
  }

  bool step(const Panel& panel, const T* src, T* dst, Index bit, const T* ahead) const {
    if (rotation_.factor || window_ < kLeastFused) return plain_step(panel, src, dst, bit);
    if (window_ <= kBlock) {
      short_step({src, dst, window_, panel.count, panel.bits, bit, scale_, ahead});
      return true;
    }
    for (Index run = 0; run < panel.count; ++run) {
      long_step(panel.pool, src + run * length_, dst + run * length_, window_, window_, panel.bits[run] + bit);
    }
    return true;
  }

  // `size` elements from each of `count` runs, few enough for the first-level cache.
  struct Windows {
    const T* src;
    T* dst;
    Index size, count;
    const Index* bits;  // where each one's signs begin, but for `offset`
    Index offset;
    T scale;
    const T* ahead;
  };

  void short_step(Windows w) const {
    const int stages = log2(w.size / W), head_bits = stages <= 4 ? stages : stages % 3 == 1 ? 4 : 3;
    const Index done = Index{W} << head_bits, together = w.size == length_ ? w.count : 1;
    const auto other_stages = [&](const T* from, T scale) {
      for (Index at = 0; at < w.count * length_; at += together * length_) {
        passes<S>(from + at, w.dst + at, together * w.size, done, w.size, scale);
      }
    };
    if (inverse_ && done < w.size) other_stages(w.src, 1), w.src = w.dst;
    with_radix(head_bits, [&](auto radix) {
      if constexpr (radix * W >= kLeastFused) {
        if (inverse_) heads<radix, true>(w, w.scale);
        else heads<radix, false>(w, done < w.size ? 1 : w.scale);
      }
    });
    if (!inverse_ && done < w.size) other_stages(w.dst, w.scale);
  }

  template <int R, bool kInverse>
  __attribute__((noinline)) void heads(const Windows& given, T scale) const {
    const Windows w = given;  // a copy, which stores cannot alias
    const Index pitch = length_;
    for (Index run = 0; run < w.count; ++run) {
      Signs signs(rotation_.signs, w.bits[run] + w.offset);
      for (Index at = run * pitch; at < run * pitch + w.size; at += R * W, signs.skip(R * W)) {
        if (w.ahead) prefetch(w.ahead + at, R * W);
        V v[R];
        butterflies<S, R, R, true, !kInverse>(v, [&](int i) {
          const V x = S::load(w.src + at + i * W);
          return kInverse ? x : signs.flip(i, x);
        });
        if (kInverse || scale != 1) {
          FFBJAX_UNROLL
          for (int i = 0; i < R; ++i) v[i] *= scale;
        }
        FFBJAX_UNROLL
        for (int i = 0; i < R; ++i) S::store(w.dst + at + i * W, kInverse ? signs.flip(i, v[i]) : v[i]);
      }
    }
  }

  // The stages below `span`, on `size` elements of one window. It splits them until they fit the cache.
  void long_step(Pool& pool, const T* src, T* dst, Index size, Index span, Index bit) const {
    const int workers = workers_for(pool, size);
    if (size > span && (span <= kBlock || size / span >= 4 * workers)) {
      return share(pool, workers, size / span, [&](int, Index begin, Index end) {
        Alone alone;
        for (Index at = begin * span; at < end * span; at += span) {
          long_step(alone, src + at, dst + at, span, span, bit + at);
        }
      });
    }
    if (span <= kBlock) return short_step({src, dst, span, 1, &bit, 0, inverse_ ? scale_ : 1, nullptr});
    const Index part = span / 8, strip = min(part, kBlock);
    const auto top_stages = [&](const T* from, T scale) {
      share(pool, workers, size / 8 / strip, [&](int, Index begin, Index end) {
        for (Index column = begin * strip; column < end * strip; column += strip) {
          const Index at = column / part * span + column % part;
          pass<S>(from + at, dst + at, 3, 1, part, strip, scale);
        }
      });
    };
    if (inverse_) top_stages(src, 1), src = dst;
    long_step(pool, src, dst, size, part, bit);
    if (!inverse_) top_stages(dst, span == window_ ? scale_ : 1);
  }

  // All the rounds of a long power of two, in one more sweep than there are rounds, not two for each.
  //
  // A sweep does either the stages within each eighth of the run, or the three between the eighths. They commute,
  // so every other round takes them in the other order, and a sweep both ends one round and begins the next.
  bool turning_rounds(Pool& pool, const T* src, T* dst, Index first_bit) const {
    constexpr Index kStrip = kBlock / 8;
    const Index part = length_ / 8, rounds = rotation_.rounds;
    const int workers = workers_for(pool, length_);
    std::atomic<bool> done{true};
    for (Index i = 0; i <= rounds; ++i, src = dst) {
      // Going forwards, sweep k ends round k - 1, flips, and begins round k.
      const Index sweep = inverse_ ? rounds - i : i, bit = first_bit + sweep * rotation_.words * 32;
      const bool ends = i > 0, begins = i < rounds, flips = sweep < rounds;
      if (sweep % 2) {
        share(pool, workers, part / kStrip, [&](int, Index begin, Index end) {
          for (Index at = begin * kStrip; at < end * kStrip; at += kStrip) {
            if (ends) pass<S>(src + at, dst + at, 3, 1, part, kStrip, scale_);
            for (Index row = at; flips && row < length_; row += part) flip(dst + row, dst + row, kStrip, bit + row);
            if (begins) pass<S>(src + at, dst + at, 3, 1, part, kStrip, T(1));
          }
        });
        continue;
      }
      share(pool, workers > 8 ? 1 : workers, 8, [&](int, Index begin, Index end) {
        Alone alone;
        Pool& helpers = workers > 8 ? pool : alone;
        for (Index at = begin * part; at < end * part; at += part) {
          const Wht unflipped{kType, src + at, dst + at, 1, part, 1, 1, nullptr, inverse_ ? 1 : scale_};
          if (sweep && !inverse_ && !run<Isa::FFBJAX_VARIANT>(unflipped, helpers)) done = false;
          if (flips) long_step(helpers, src + at, dst + at, part, part, bit + at);
          if (sweep && inverse_ && !run<Isa::FFBJAX_VARIANT>(unflipped, helpers)) done = false;
        }
      });
    }
    return done;
  }

  // With a factor or a tiny window, the flips take a pass of their own, and the transform's job does the rest.
  bool plain_step(const Panel& panel, const T* src, T* dst, Index bit) const {
    if (!inverse_) flip(panel, src, dst, bit), src = dst;
    bool done = true;
    const Index together = window_ == length_ ? panel.count : 1, order = rotation_.order;
    for (Index at = 0; at < panel.count * length_; at += together * length_) {
      const Wht wht{kType, src + at, dst + at, together, window_ / order, 1, order, rotation_.factor, scale_};
      done &= run<Isa::FFBJAX_VARIANT>(wht, panel.pool);
    }
    if (inverse_) flip(panel, dst, dst, bit);
    return done;
  }

  void flip(const Panel& panel, const T* src, T* dst, Index bit) const {
    for (Index run = 0; run < panel.count; ++run, src += length_, dst += length_) {
      const Index first = panel.bits[run] + bit;
      in_strips(panel.pool, window_, [&](Index at, Index size) { flip(src + at, dst + at, size, first + at); });
    }
  }

  void flip(const T* src, T* dst, Index size, Index bit) const {
    Signs signs(rotation_.signs, bit);
    const Index whole = size / kLeastFused * kLeastFused;
    for (Index at = 0; at < whole; at += kLeastFused, signs.skip(kLeastFused)) {
      FFBJAX_UNROLL
      for (int i = 0; i < kLeastFused / W; ++i) S::store(dst + at + i * W, signs.flip(i, S::load(src + at + i * W)));
    }
    for (Index at = whole; at < size; ++at) {
      const int negative = rotation_.signs[(bit + at) >> 5] >> ((bit + at) & 31) & 1;
      dst[at] = src[at] * T(1 - 2 * negative);
    }
  }

  const Rotation& rotation_;
  bool inverse_;
  Index length_, window_;
  T scale_;
};

// Where an element lies in an array of 16 or 32 bits.
const void* element(Type type, const void* array, Index index) {
  return static_cast<const char*>(array) + index * (type == Type::kFloat32 ? 4 : 2);
}

// A panel of 16-bit numbers to and from float32.
void widen_panel(Pool& pool, Type type, const void* src, Index first, float* dst, Index size) {
  const auto* const halves = static_cast<const std::uint16_t*>(src) + first;
  in_strips(pool, size, [&](Index at, Index count) { widen(type, halves + at, dst + at, count); });
}

void narrow_panel(Pool& pool, Type type, const float* src, void* dst, Index first, Index size) {
  auto* const halves = static_cast<std::uint16_t*>(dst) + first;
  in_strips(pool, size, [&](Index at, Index count) { narrow(type, src + at, halves + at, count); });
}

template <class T>
bool rotate_directly(const Rotate& job, const Panels& panels) {
  const Rotator<T> rotator(job.rotation, job.inverse);
  return panels.each([&](const Panel& panel) {
    const Index at = panel.first * job.rotation.length, size = panel.count * job.rotation.length;
    const T* const src = static_cast<const T*>(job.src) + at;
    T* const dst = static_cast<T*>(job.dst) + at;
    return rotator.apply_in_range(panel, src, dst, src + size, dst + size);
  });
}

bool rotate(const Rotate& job, Pool& pool) {
  const Panels panels(job.rotation, pool);
  if (job.type == Type::kFloat32) return rotate_directly<float>(job, panels);
  if (job.type == Type::kFloat64) return rotate_directly<double>(job, panels);
  const Rotator<float> rotator(job.rotation, job.inverse);
  const Scratch<float> wide(panels.workers(), panels.elements());
  return wide && panels.each([&](const Panel& panel) {
    const Index at = panel.first * job.rotation.length, size = panel.count * job.rotation.length;
    float* const sums = wide[panel.worker];
    widen_panel(panel.pool, job.type, job.src, at, sums, size);
    const bool done = rotator.apply_in_range(panel, sums, sums, element(job.type, job.src, at + size),
                                             element(job.type, job.dst, at + size));
    narrow_panel(panel.pool, job.type, sums, job.dst, at, size);
    return done;
  });
}

}  // namespace
}  // namespace ffbjax
