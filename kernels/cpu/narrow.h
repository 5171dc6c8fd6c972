// Whole nets so narrow that a few samples stay in registers from their inputs to their outputs.
//
// As in layers.h, a vector holds neighbouring units of one sample. Each sample has its own pointers, so
// samples of different nets go through the stages together, and hide each other's latencies. Slopes are read
// where they lie.
#pragma once

#include "butterflies.h"
#include "ends.h"

namespace ffbjax {
namespace {

template <class S>
class Narrow {
  using T = typename S::Scalar;
  using V = typename S::V;
  static constexpr int W = S::lanes, N = kWithWeights<S>;

 public:
  static constexpr Index kWidest = N * W;

  Narrow(const Stack& stack, const Ends<S>& ends)
      : ends_(ends), width_(stack.width), depth_(stack.depth), outputs_(stack.outputs), scale_(T(stack.scale)) {
    units_[0] = ends.first_units();
    for (int i = 1; i < N; ++i) units_[i] = ends.next_units(units_[i - 1]);
  }

  // Runs the net on a tile. Its list of samples and the scratch `x` have room for a multiple of N vectors.
  void forward(const Tile<T>& tile, T* x) const {
    if (ends_.in_dim() > W && ends_.in_dim() < width_) {
      ends_.repeat(tile, x);
      for (Index row = 0; row < tile.rows; ++row) tile.samples[row].inputs = x + row * width_;
    }
    with_radix<N>(log2(width_ / W), [&](auto vectors) { run<vectors>(tile, x); });
    if (outputs_ < width_) ends_.write(tile, x, width_);
  }

 private:
  // A sample is R vectors. Unless all its units are outputs, they are left in x.
  template <int R>
  __attribute__((noinline)) void run(const Tile<T>& tile, T* x) const {
    constexpr int kSamples = N / R;
    const Index rows = tile.rows;
    for (Index row = rows; row % kSamples; ++row) tile.samples[row] = tile.samples[rows - 1];

    for (Index row = 0; row < rows; row += kSamples) {
      const Sample<T>* const own = tile.samples + row;
      V v[N];
      const auto set = [&](auto value) __attribute__((always_inline)) {
        FFBJAX_UNROLL
        for (int i = 0; i < N; ++i) v[i] = value(v[i], own[i / R], i % R * W);
      };
      read<R>(own, v);

      for (Index layer = 0;; ++layer) {
        if (layer || ends_.gains()) {
          among_vectors<N, R>(v);
          if (R > 1 && layer == depth_ && outputs_ <= W) {
            finish_first_vectors<R>(v, x + row * R * W);
            break;
          }
          S::template stages<N>(v);
        }
        if (layer == depth_) {
          const bool whole = outputs_ == R * W;
          if (whole && ends_.gains()) set([](V y, auto& sample, int j) { return y + S::load(sample.out_bias + j); });
          T* const to = (whole ? tile.outputs : x) + row * R * W;
          FFBJAX_UNROLL
          for (int i = 0; i < N; ++i) {
            if (i < R || row + i / R < rows) S::store(to + i * W, v[i]);
          }
          break;
        }
        if (layer == 0) set([](V h, auto& sample, int j) { return h + S::load(sample.bias + j); });
        set([skip = layer * 2 * R * W, scale = scale_](V h, auto& sample, int j) {
          return h * (scale * S::by_sign_of_pairs(h, sample.slopes + skip + 2 * j, typename S::Lanes{}));
        });
      }
    }
  }

  template <int R>
  FFBJAX_INLINE void read(const Sample<T>* own, V* v) const {
    if (ends_.in_dim() <= W && ends_.in_dim() < R * W) {
      const Partial<S> inputs(ends_.in_dim());
      FFBJAX_UNROLL
      for (int first = 0; first < N; first += R) {
        const V given = inputs.load(own[first / R].inputs);
        FFBJAX_UNROLL
        for (int i = 0; i < R; ++i) v[first + i] = permute<S>(given, units_[i]);
      }
    } else {
      FFBJAX_UNROLL
      for (int i = 0; i < N; ++i) v[i] = S::load(own[i / R].inputs + i % R * W);
    }
    if (const T* const gains = ends_.gains()) {
      FFBJAX_UNROLL
      for (int i = 0; i < N; ++i) v[i] *= S::load(gains + i % R * W);
    }
  }

  // The stages within vectors, for only the first of each sample.
  template <int R>
  static FFBJAX_INLINE void finish_first_vectors(const V* v, T* to) {
    V first[N / R];
    FFBJAX_UNROLL
    for (int i = 0; i < N / R; ++i) first[i] = v[i * R];
    S::template stages<N / R>(first);
    FFBJAX_UNROLL
    for (int i = 0; i < N / R; ++i) S::store(to + i * R * W, first[i]);
  }

  const Ends<S>& ends_;
  Index width_, depth_, outputs_;
  T scale_;
  typename S::Bits units_[N];  // which input each lane repeats
};

}  // namespace
}  // namespace ffbjax
