// Layers of 32 to 128 vectors in one pass each, for instruction sets with 32 registers.
//
// A vector's index in its row has a low digit of three bits and a high one. As in columns.h, a pass ends one
// layer's transform on one digit, activates, and begins the next on the same digit and within vectors.
#pragma once

#include "butterflies.h"

namespace ffbjax {
namespace {

template <class S>
class Turns {
  using T = typename S::Scalar;
  using V = typename S::V;
  static constexpr int W = S::lanes, N = 16;

 public:
  static constexpr int kLow = 8;
  static bool suits(Index width) { return kWithWeights<S> == N && width >= 4 * kLow * W && width <= N * kLow * W; }

  // The rows of x have had all of a transform but its high digit.
  Turns(T* x, Index size, Index width) : x_(x), size_(size), width_(width) {}

  // Ends the transform, adds `bias` if there is one, and begins a layer. See `head` for `ahead`.
  void next(const T* bias, const T* slopes, const T* ahead) {
    turn(bias, slopes, x_, ahead);
    high_ = !high_;
  }

  // y = the transform, ended, plus `bias` if there is one.
  void finish(const T* bias, T* y) const { turn(bias, nullptr, y, nullptr); }

 private:
  void turn(const T* bias, const T* slopes, T* y, const T* ahead) const {
    if (!high_) return pass<kLow, 1>(bias, slopes, y, ahead);
    with_radix<N, 4>(log2(width_ / (kLow * W)), [&](auto high) { pass<high, kLow>(bias, slopes, y, ahead); });
  }

  // On sets of R vectors that are `kApart` apart.
  template <int R, int kApart>
  __attribute__((noinline)) void pass(const T* bias, const T* slopes, T* y, const T* ahead) const {
    constexpr int kStep = kApart == 1 ? R : 1;
    const Index width = kApart == 1 ? width_ : R * kApart * W, pitch = padded<T>(width);
    const Index starts = kApart == 1 ? width : kApart * W;
    const auto unit = [](int i) { return (i / R * kStep + i % R * kApart) * W; };
    for (const T *x = x_, *const end = x_ + size_; x < end; x += width, y += width) {
#pragma GCC unroll 1
      for (Index j = 0; j < starts; j += N / R * kStep * W) {
        if (ahead) prefetch(ahead, N * W), ahead += N * W;
        V v[N];
        butterflies<S, N, R, false>(v, [&](int i) { return S::load(x + j + unit(i)); });
        if (bias) {
          FFBJAX_UNROLL
          for (int i = 0; i < N; ++i) v[i] += S::load(bias + j + unit(i));
        }
        if (slopes) {
          butterflies<S, N, R, true, true>(v, [&](int i) {
            const T* const own = slopes + j + unit(i);
            return v[i] * S::by_sign(v[i], S::load(own), S::load(own + pitch));
          });
        }
        FFBJAX_UNROLL
        for (int i = 0; i < N; ++i) S::store(y + j + unit(i), v[i]);
      }
    }
  }

  T* x_;
  Index size_, width_;
  bool high_ = true;  // which digit is still to do
};

}  // namespace
}  // namespace ffbjax
