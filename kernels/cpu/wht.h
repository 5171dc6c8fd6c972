// The whole transform: dtypes, the factor, and threads.
#pragma once

#include "butterflies.h"
#include "factor.h"
#include "halves.h"
#include "wht_job.h"
#include "workers.h"

namespace ffbjax {
namespace {

// Sums are of type T. Arrays of 16 bits are widened into scratch memory, and rounded once at the end.
template <class T, class Stored = T>
class WhtJob {
  static constexpr bool kWidened = !std::is_same_v<T, Stored>;
  static constexpr Index kBlock = kBlockBytes / sizeof(T);

 public:
  WhtJob(const Wht& wht, Pool& pool)
      : wht_(wht),
        pool_(pool),
        src_(static_cast<const Stored*>(wht.src)),
        dst_(static_cast<Stored*>(wht.dst)),
        span_(wht.length * wht.inner),
        slab_(wht.order * span_),
        size_(wht.slabs * slab_),
        workers_(workers_for(pool, size_ * (1 + wht.order / 16))),
        scale_(wht.factor ? 1 : T(wht.scale)),
        factor_(wht.factor, wht.order, span_, T(wht.scale)),
        tables_(wht.factor ? workers_ : 0, factor_.scratch_size()) {}

  bool run() {
    if (size_ == 0) return true;
    const bool balanced = wht_.slabs % workers_ == 0 || wht_.slabs >= 4 * workers_;
    return tables_ && (balanced ? by_slabs() : within_slabs());
  }

 private:
  // Each thread takes whole slabs, and finishes a few at a time while they are in its cache.
  bool by_slabs() {
    Index step = max(1, kBlock / slab_);
    if (wht_.factor) step = ceil_div(ceil_div(step * span_, factor_.width()) * factor_.width(), span_);
    if (!kWidened && !wht_.factor) step = wht_.slabs;
    const Scratch<T> wide(kWidened ? workers_ : 0, min(step, wht_.slabs) * slab_);
    if (!wide) return false;
    share(pool_, workers_, wht_.slabs, [&](int worker, Index begin, Index end) {
      for (Index slab = begin; slab < end; slab += step) {
        const Index slabs = min(step, end - slab), at = slab * slab_;
        T* const sums = kWidened ? wide[worker] : reinterpret_cast<T*>(dst_ + at);
        start(at, sums, slabs * slab_, wht_.length, scale_);
        if (wht_.factor) factor_.apply(sums, 0, slabs * span_, tables_[worker]);
        finish(sums, at, slabs * slab_);
      }
    });
    return true;
  }

  // Too few slabs to go round: threads share the parts of each, and then the columns of the last passes.
  bool within_slabs() {
    const Scratch<T> wide(kWidened, size_);
    if (!wide) return false;
    T* const sums = kWidened ? wide[0] : reinterpret_cast<T*>(dst_);

    Index length = wht_.length;
    while (length > 1 && size_ / (length * wht_.inner) < 4 * workers_) length = max(1, length / 8);
    const Index part = length * wht_.inner;
    share(pool_, workers_, size_ / part, [&](int, Index begin, Index end) {
      start(begin * part, sums + begin * part, (end - begin) * part, length, part == span_ ? scale_ : 1);
    });

    for (Index distance = part, next; distance < span_; distance = next) {
      next = min(8 * distance, span_);
      const Index strips = ceil_div(distance, kBlock);
      share(pool_, workers_, size_ / next * strips, [&](int, Index begin, Index end) {
        for (Index task = begin; task < end; ++task) {
          const Index column = task % strips * kBlock, columns = min(kBlock, distance - column);
          T* const strip = sums + task / strips * next + column;
          pass<Widest<T>>(strip, strip, log2(next / distance), 1, distance, columns, next == span_ ? scale_ : 1);
        }
      });
    }

    if (wht_.factor) {
      const Index columns = wht_.slabs * span_, panel = factor_.width();
      share(pool_, workers_, ceil_div(columns, panel), [&](int worker, Index begin, Index end) {
        factor_.apply(sums, begin * panel, min(end * panel, columns), tables_[worker]);
      });
    }
    if (kWidened) {
      share(pool_, workers_, size_, [&](int, Index begin, Index end) { finish(sums + begin, begin, end - begin); });
    }
    return true;
  }

  void start(Index at, T* sums, Index size, Index length, T scale) const {
    if constexpr (kWidened) {
      widen(wht_.type, src_ + at, sums, size);
      transform(sums, sums, size, length, wht_.inner, scale);
    } else {
      transform(src_ + at, sums, size, length, wht_.inner, scale);
    }
  }

  void finish([[maybe_unused]] const T* sums, [[maybe_unused]] Index at, [[maybe_unused]] Index size) const {
    if constexpr (kWidened) narrow(wht_.type, sums, dst_ + at, size);
  }

  const Wht& wht_;
  Pool& pool_;
  const Stored* src_;
  Stored* dst_;
  Index span_, slab_, size_;
  int workers_;
  T scale_;  // for the butterflies: a factor comes after them, and takes the scale instead
  Factor<T> factor_;
  Scratch<T> tables_;
};

bool wht(const Wht& wht, Pool& pool) {
  if (wht.type == Type::kFloat32) return WhtJob<float>(wht, pool).run();
  if (wht.type == Type::kFloat64) return WhtJob<double>(wht, pool).run();
  return WhtJob<float, std::uint16_t>(wht, pool).run();
}

}  // namespace
}  // namespace ffbjax
