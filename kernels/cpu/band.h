// A cyclic banded matrix on a few rows: y[i] is the sum over k of weights[k][i] * x[i + k].
#pragma once

#include "butterflies.h"

namespace ffbjax {
namespace {

// Each row has a margin on both sides, into which its other end is copied, so that any shift is one load.
template <class S, class T = typename S::Scalar>
class Band {
  using V = typename S::V;

 public:
  Band(Index width, Index most_taps) : width_(width), margin_(ceil_div(most_taps, kLine<T>) * kLine<T>) {}

  // The distance between rows, which is an odd number of cache lines. The first row begins at `margin`.
  Index pitch() const { return (width_ + margin_) | kLine<T>; }
  Index margin() const { return margin_; }

  // y = W x. Fills the margin after each row of x.
  void apply(const T* weights, Index taps, T* x, T* y, Index rows) const {
    for (Index row = 0; row < rows; ++row) copy_margin(x + row * pitch(), x + row * pitch() + width_);
    in_groups(taps, false, [&](auto count, Index first, bool adds) {
      const Index width = width_, pitch = this->pitch(), end = rows * pitch;
      for (Index i = 0; i < width; i += S::lanes) {
        V w[count];
        for (int k = 0; k < count; ++k) w[k] = S::load(weights + (first + k) * width + i);
        for (Index at = i; at < end; at += pitch) {
          V sum = adds ? S::load(y + at) : V{};
          for (int k = 0; k < count; ++k) sum += w[k] * S::load(x + at + first + k);
          S::store(y + at, sum);
        }
      }
    });
  }

  // d_x = Wᵀ d_y, or d_x += that, and adds the weights' gradient. Fills the margin before each row of d_y.
  // Both the weights and their gradient are `by_columns`, so the two products share their loads.
  void pull(const T* columns, Index taps, const T* x, T* d_y, T* d_x, bool adds, T* d_columns, Index rows) const {
    for (Index row = 0; row < rows; ++row) {
      T* const before = d_y + row * pitch() - margin_;
      copy_margin(before + width_, before);
    }
    in_groups(taps, adds, [&](auto count, Index first, bool adds) {
      const Index width = width_, pitch = this->pitch(), end = rows * pitch;
      for (Index i = 0; i < width; i += S::lanes) {
        V w[count], d_w[count];
        const Index own = first * width + i;
        for (int k = 0; k < count; ++k) {
          w[k] = S::load(columns + own + k * width), d_w[k] = S::load(d_columns + own + k * width);
        }
        for (Index at = i; at < end; at += pitch) {
          const V input = S::load(x + at);
          V sum = adds ? S::load(d_x + at) : V{};
          for (int k = 0; k < count; ++k) {
            const V d = in_register(S::load(d_y + at - first - k));
            sum += w[k] * d, d_w[k] += input * d;
          }
          S::store(d_x + at, sum);
        }
        for (int k = 0; k < count; ++k) S::store(d_columns + own + k * width, d_w[k]);
      }
    });
  }

  // Lists `count` matrices' weights by the element that they read: to[k][i + k] = from[k][i]. Or goes `back`.
  void by_columns(const T* from, T* to, Index count, Index taps, bool back) const {
    for (Index row = 0; row < count * taps; ++row, from += width_, to += width_) {
      const Index shift = back ? width_ - row % taps : row % taps;
      std::memcpy(to + shift, from, (width_ - shift) * sizeof(T));
      std::memcpy(to, from + width_ - shift, shift * sizeof(T));
    }
  }

 private:
  // Calls f(count, first, adds) for groups of taps whose weights fit in registers.
  template <class F>
  static FFBJAX_INLINE void in_groups(Index taps, bool adds, F f) {
    for (Index first = 0; first < taps; adds = true) {
      with_radix<kWithWeights<S> / 2>(63 - __builtin_clzll(taps - first), [&](auto count) {
        f(count, first, adds);
        first += count;
      });
    }
  }

  // Or the compiler may load it once for each use, and an unaligned load costs two.
  static FFBJAX_INLINE V in_register(V v) {
#ifdef __AVX512F__
    asm("" : "+v"(v));
#endif
    return v;
  }

  FFBJAX_INLINE void copy_margin(const T* from, T* to) const {
    for (Index i = 0; i < margin_; i += S::lanes) S::store(to + i, S::load(from + i));
  }

  Index width_, margin_;
};

}  // namespace
}  // namespace ffbjax
