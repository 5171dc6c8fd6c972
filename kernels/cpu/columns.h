// One net's layers with a sample in each lane: the fastest way to score a population of narrow nets.
//
// A vector is one unit of several samples, so no butterfly needs a shuffle. A unit's index has two
// digits, and a transform is one pass over each, in either order. So a pass can end one layer's
// transform, activate, and begin the next on the same digit: a layer loads and stores each vector once.
#pragma once

#include "butterflies.h"
#include "population.h"

namespace ffbjax {
namespace {

template <class S>
class Columns {
  using T = typename S::Scalar;
  using V = typename S::V;
  static constexpr int W = S::lanes;

 public:
  // Whether this beats a vector along the units, given how many nets share the cost of transposing an input.
  static bool suits(const Stack& stack, Index sharing) {
    const bool fills_lanes = 4 * stack.batch >= 3 * W * ceil_div(stack.batch, W);
    return stack.group == 1 && stack.width >= 16 && stack.width <= 256 && fills_lanes && sharing >= 16;
  }

  explicit Columns(const Stack& stack) : width_(stack.width), depth_(stack.depth), outputs_(stack.outputs) {}

  // tile[unit][lane] = inputs[lane][unit], with zeros in the lanes past `samples`.
  void transpose_in(const T* inputs, Index samples, T* tile) const {
    for (Index unit = 0; unit < width_; ++unit) {
      for (Index lane = 0; lane < W; ++lane) tile[unit * W + lane] = lane < samples ? inputs[lane * width_ + unit] : 0;
    }
  }

  // Runs the net on a tile whose inputs are transposed. `x` is scratch for one more.
  void forward(const Tile<T>& tile, T* x) const {
    const T *inputs = tile.samples->inputs, *const bias = tile.samples->bias;
    if (tile.biased) {
      for (Index unit = 0; unit < width_; ++unit) S::store(x + unit * W, S::load(inputs + unit * W) + bias[unit]);
      inputs = x;
    }
    with_radix(log2(width_ / 16), [&](auto sixteens) { layers<16 * sixteens>(tile, inputs, x); });
    transpose_out(x, tile.rows, tile.outputs);
  }

 private:
  // The digits take turns so that the low one comes last, when it is needed only as far as the outputs.
  template <int kWidth>
  void layers(const Tile<T>& tile, const T* inputs, T* x) const {
    constexpr int kLow = 1 << log2(kWidth) / 2, kHigh = kWidth / kLow, kPitch = padded<T>(kWidth);
    const T* slopes = tile.packed;
    const Index size = tile.rows * outputs_, portion = size / depth_;
    for (Index layer = 0, fetched = 0; layer < depth_; ++layer, slopes += 2 * kPitch) {
      for (; fetched < (layer + 1) * portion; fetched += kLine<T>) __builtin_prefetch(tile.outputs + fetched);
      if ((depth_ - layer) % 2) {
        if (layer) layer_pass<kWidth, kHigh, kLow, true>(x, x, slopes);
        else layer_pass<kWidth, kHigh, kLow, false>(inputs, x, slopes);
      } else {
        if (layer) layer_pass<kWidth, kLow, 1, true>(x, x, slopes);
        else layer_pass<kWidth, kLow, 1, false>(inputs, x, slopes);
      }
    }
    pass_columns<S, kLow, false>(x, x, ceil_div(outputs_, kLow), W, W, T(1));
  }

  // For each set of R units that are `kApart` apart: ends a transform, activates, and begins the next.
  template <int kWidth, int R, int kApart, bool kEnds>
  __attribute__((noinline)) static void layer_pass(const T* src, T* dst, const T* slopes) {
    constexpr int N = max(R, kWithWeights<S>), kStep = kApart == 1 ? R : 1, kStride = N / R * kStep;
#pragma GCC unroll 1
    for (int done = 0; done < kWidth; done += N, src += kStride * W, dst += kStride * W, slopes += kStride) {
      const auto unit = [](int i) { return i / R * kStep + i % R * kApart; };
      V before[N], after[N];
      butterflies<S, N, kEnds ? R : 1, false>(before, [&](int i) { return S::load(src + unit(i) * W); });
      butterflies<S, N, R, false>(after, [&](int i) {
        const T* const own = slopes + unit(i);
        return before[i] * S::by_sign(before[i], S::splat(own[0]), S::splat(own[padded<T>(kWidth)]));
      });
      FFBJAX_UNROLL
      for (int i = 0; i < N; ++i) S::store(dst + unit(i) * W, after[i]);
    }
  }

  void transpose_out(const T* x, Index samples, T* outputs) const {
    const Index pitch = outputs_;
    for (Index unit = 0; unit < pitch; unit += W) {
      V v[W];
      FFBJAX_UNROLL
      for (int i = 0; i < W; ++i) v[i] = S::load(x + (unit + i) * W);
      S::transpose(v);
      if (samples == W && unit + W <= pitch) {
        FFBJAX_UNROLL
        for (int i = 0; i < W; ++i) S::store(outputs + i * pitch + unit, v[i]);
      } else {
        T block[W][W];
        FFBJAX_UNROLL
        for (int i = 0; i < W; ++i) S::store(block[i], v[i]);
        for (int i = 0; i < samples; ++i)
          std::memcpy(outputs + i * pitch + unit, block[i], min(W, pitch - unit) * sizeof(T));
      }
    }
  }

  Index width_, depth_, outputs_;
};

}  // namespace
}  // namespace ffbjax
