// The arithmetic of local fields: small matrix products through tables of offsets, and transposes.
#pragma once

#include "partial.h"

namespace ffbjax {
namespace {

// The first lanes of the widest vector, which are often all of them. Only AVX-512 can leave some out for free.
template <class T>
class FirstLanes {
  using S = Widest<T>;
  using V = typename S::V;
  static constexpr bool kFree = sizeof(V) == 64;

 public:
  explicit FirstLanes(Index count) : some_(count), all_(!kFree && count == S::lanes) {}

  FFBJAX_INLINE V load(const T* from) const { return all_ ? S::load(from) : some_.load(from); }

  FFBJAX_INLINE void store(T* to, V v) const {
    if (kFree) some_.store(to, v);
    else if (all_) S::store(to, v);
    else store_some(some_, to, v);
  }

 private:
  __attribute__((noinline)) static void store_some(Partial<S> some, T* to, V v) { some.store(to, v); }

  Partial<S> some_;
  bool all_;
};

// out[out_rows[m] + j] = the sum over k of a[a_rows[m] + a_steps[k]] * b[b_steps[k] + j], or += if `add`,
// for m < rows, k < steps and j < width. Vectors lie along j.
template <class T>
struct Product {
  Index rows, steps, width;
  const T* a;
  const Index *a_rows, *a_steps;
  const T* b;
  const Index* b_steps;
  T* out;
  const Index* out_rows;
  bool add = false;
};

template <class T>
struct Blocks {
  using S = Widest<T>;
  using V = typename S::V;
  static constexpr int W = S::lanes;
  // Sums for this many rows, two vectors wide, fit the registers.
  static constexpr int kRows = S::registers == 32 ? 8 : 6;

  __attribute__((noinline)) static void multiply(const Product<T>& p) {
    constexpr auto heights = std::make_integer_sequence<int, kRows>{};
    for (Index row = 0, height; row < p.rows; row += height) {
      // The last two blocks share their rows evenly: a very short one would wait on its own sums.
      const Index left = p.rows - row;
      height = left <= kRows ? left : min(left / 2, kRows);
      Index j = 0;
      for (; j + 2 * W <= p.width; j += 2 * W) block_of<2>(height, heights)(p, row, j);
      for (; j < p.width; j += W) block_of<1>(height, heights)(p, row, j);
    }
  }

  // y[u] = the sum over t < taps of window[t] * w[u * taps + t], for u < units. Vectors lie along t.
  static void dots(const T* window, const T* w, Index units, Index taps, T* y) {
    if (units == 1) dots_by<1>(window, w, units, taps, y);
    else if (units <= 4) dots_by<min(4, W)>(window, w, units, taps, y);
    else dots_by<min(8, W)>(window, w, units, taps, y);
  }

  // w[u * taps + t] += the sum over i < windows and j < width of
  // x[cells[i] + tap_cells[t] + j] * y[(i * units + u) * pitch + j]. Vectors lie along j, and `width` is whole ones.
  __attribute__((noinline)) static void add_dots(const T* x, const Index* cells, Index windows, const Index* tap_cells,
                                                 Index taps, const T* y, Index units, Index pitch, Index width, T* w) {
    constexpr int N = min(4, W), M = W / N;  // M units by N taps give one vector of totals.
    for (Index tap = 0; tap < taps; tap += N) {
      for (Index unit = 0; unit < units; unit += M) {
        const T *xs[N], *ys[M];
        FFBJAX_UNROLL
        for (int n = 0; n < N; ++n) xs[n] = opaque(x + tap_cells[min(tap + n, taps - 1)]);
        FFBJAX_UNROLL
        for (int m = 0; m < M; ++m) ys[m] = opaque(y + min(unit + m, units - 1) * pitch);
        V sums[W] = {};
        for (Index i = 0; i < windows; ++i) {
          Index in_x = cells[i], in_y = i * units * pitch;
          for (const Index end = in_y + width; in_y < end; in_x += W, in_y += W) {
            FFBJAX_UNROLL
            for (int k = 0; k < W; ++k) sums[k] += S::load(ys[k / N] + in_y) * S::load(xs[k % N] + in_x);
          }
        }
        T block[W];
        S::store(block, totals<W>(sums));
        for (Index m = 0; m < min(M, units - unit); ++m) {
          using Row = Simd<T, N>;
          T* const to = w + (unit + m) * taps + tap;
          if (tap + N <= taps) Row::store(to, Row::load(to) + Row::load(block + m * N));
          else
            for (int n = 0; n < N - 1 && tap + n < taps; ++n) to[n] += block[m * N + n];
        }
      }
    }
  }

  // to[j * to_pitch + i] = from[i * from_pitch + j], for i < rows and j < columns.
  __attribute__((noinline)) static void transpose(const T* from, Index from_pitch, Index rows, Index columns, T* to,
                                                  Index to_pitch) {
    for (Index i = 0; i < rows; i += W) {
      for (Index j = 0; j < columns; j += W) {
        const T* source = from + i * from_pitch + j;
        T* target = to + j * to_pitch + i;
        const Index height = min(W, rows - i), width = min(W, columns - j);
        if (height == W && width == W) transpose_block(source, from_pitch, W, W, target, to_pitch, S{}, S{});
        else transpose_block(source, from_pitch, height, width, target, to_pitch, First(width), First(height));
      }
    }
  }

 private:
  using First = FirstLanes<T>;

  template <class Lanes>
  static FFBJAX_INLINE void transpose_block(const T* from, Index from_pitch, Index height, Index width, T* to,
                                            Index to_pitch, Lanes in, Lanes out) {
    V v[W];
    FFBJAX_UNROLL
    for (int k = 0; k < W; ++k) {
      v[k] = in.load(from);
      prefetch(from + 3 * W, 1);
      if (k + 1 < height) from = opaque(from + from_pitch);
    }
    S::transpose(v);
    FFBJAX_UNROLL
    for (int k = 0; k < W; ++k) {
      if (k == width) break;
      out.store(to, v[k]);
      prefetch(to + 3 * W, 1);
      to = opaque(to + to_pitch);
    }
  }

  // Keeps a pointer in a register. GCC would otherwise rebuild it from parts that it has had to spill.
  template <class Pointer>
  static FFBJAX_INLINE Pointer opaque(Pointer pointer) {
    asm("" : "+r"(pointer));
    return pointer;
  }

  template <int N, int... M>
  static FFBJAX_INLINE auto block_of(Index height, std::integer_sequence<int, M...>) {
    static constexpr void (*kBlocks[])(const Product<T>&, Index, Index) = {block<M + 1, N>...};
    return kBlocks[height - 1];
  }

  // M rows of N vectors, from column j on. A single vector may be cut short.
  template <int M, int N>
  static void block(const Product<T>& p, Index row, Index j) {
    const auto lanes = [&] {
      if constexpr (N == 1) return First(min(W, p.width - j));
      else return S{};
    }();
    const T *a[M], *const b = opaque(p.b + j);
    V sums[M * N] = {};
    FFBJAX_UNROLL
    for (int m = 0; m < M; ++m) a[m] = opaque(p.a + p.a_rows[row + m]);
    const Index *const a_steps = p.a_steps + p.steps, *const b_steps = p.b_steps + p.steps;
    Index k = -p.steps;
    do {
      const T* const from = opaque(b + b_steps[k]);
      V factors[N];
      FFBJAX_UNROLL
      for (int n = 0; n < N; ++n) factors[n] = lanes.load(from + n * W);
      FFBJAX_UNROLL
      for (int i = 0; i < M * N; ++i) sums[i] += a[i / N][a_steps[k]] * factors[i % N];
    } while (++k);
    T* out[M];
    FFBJAX_UNROLL
    for (int m = 0; m < M; ++m) out[m] = p.out + j + p.out_rows[row + m];
    if (p.add) {
      FFBJAX_UNROLL
      for (int i = 0; i < M * N; ++i) sums[i] += lanes.load(out[i / N] + i % N * W);
    }
    FFBJAX_UNROLL
    for (int i = 0; i < M * N; ++i) lanes.store(out[i / N] + i % N * W, sums[i]);
  }

  template <int N>
  static void dots_by(const T* window, const T* w, Index units, Index taps, T* y) {
    const Index last = (taps - 1) / W * W;
    const First tail(taps - last);
    for (Index unit = 0; unit < units; unit += N) {
      const T* rows[N];
      V sums[N];
      const V end = tail.load(window + last);
      FFBJAX_UNROLL
      for (int n = 0; n < N; ++n) rows[n] = w + min(unit + n, units - 1) * taps, sums[n] = V{};
      for (Index t = 0; t < last; t += W) {
        FFBJAX_UNROLL
        for (int n = 0; n < N; ++n) sums[n] += S::load(window + t) * S::load(rows[n] + t);
      }
      FFBJAX_UNROLL
      for (int n = 0; n < N; ++n) sums[n] += end * tail.load(rows[n] + last);
      First(min(N, units - unit)).store(y + unit, totals<N>(sums));
    }
  }

  // Lane n of the result is the sum of the lanes of v[n].
  template <int N, int D = 1>
  static FFBJAX_INLINE V totals(V* v) {
    if constexpr (D == W) {
      return v[0];
    } else {
      if constexpr (D >= N) v[0] += S::template swap<D>(v[0], typename S::Lanes{});
      FFBJAX_UNROLL
      for (int n = 0; n + D < N; n += 2 * D) {
        S::template exchange<D>(v[n], v[n + D], typename S::Lanes{});
        v[n] += v[n + D];
      }
      return totals<N, 2 * D>(v);
    }
  }
};

}  // namespace
}  // namespace ffbjax
