// The power-of-two transform on one thread.
//
// A transform is one stage of butterflies per distance 1, 2, 4, ... A *pass* loads a few vectors, does
// as many stages as they allow in registers, and stores them. The first pass, the *head*, takes
// neighbouring vectors and also does the stages within each; it reads through a function, so that a
// caller can fuse its own work in. Rows too long for the first-level cache are split recursively.
#pragma once

#include "simd.h"

namespace ffbjax {
namespace {

constexpr Index kBlockBytes = 16 << 10;  // half a first-level cache

// Calls f with the constant 2^bits, or with the nearer of kMost and kLeast if it is not between them.
template <int kMost = 16, int kLeast = 1, class F>
FFBJAX_INLINE void with_radix(int bits, F f) {
  if constexpr (kMost > kLeast) {
    if (1 << bits < kMost) return with_radix<kMost / 2, kLeast>(bits, f);
  }
  f(std::integral_constant<int, kMost>{});
}

// A 1 that the compiler cannot see through. Then a - b * 1 gives the same bits as a - b, but runs on a
// multiplier, and those would otherwise stand idle on processors that have separate adders.
template <class T>
FFBJAX_INLINE T hidden_one() {
  T one = 1;
#ifdef __FMA__
  asm("" : "+x"(one));
#endif
  return one;
}

// The stages at distances D to R / 2 among N vectors. The first goes without `one`, so that a product
// before it can be fused in.
template <int N, int R, int D = 1, class V, class One = int>
FFBJAX_INLINE void among_vectors(V* v, One one = 1) {
  if constexpr (D < R) {
    FFBJAX_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i & D) continue;
      const V a = v[i], b = v[i + D];
      v[i] = a + b;
      if constexpr (D == 1 || std::is_integral_v<One>) v[i + D] = a - b;
      else v[i + D] = a - b * one;
    }
    among_vectors<N, R, 2 * D>(v, one);
  }
}

// How many vectors go through each stage together: half the registers. That hides the latencies, which an
// out-of-order window alone is too short to do.
template <class S>
constexpr int kTogether = S::registers / 2;

// The same where weights are read too. Only x86 multiplies straight from memory, so Arm would spill with more.
template <class S>
constexpr int kWithWeights = sizeof(typename S::V) == 64 ? 16 : 8;

// Transforms get(0), ..., get(N - 1) in runs of R vectors, and within each vector if `kWithin`.
//
// Stages go by rising distance, so that every instruction set rounds alike. With `kAnyOrder` those within
// vectors come later, which is faster.
template <class S, int N, int R, bool kWithin, bool kAnyOrder = false, class Get>
FFBJAX_INLINE void butterflies(typename S::V* v, Get get) {
  constexpr int kSome = min(N, kTogether<S>);
  const auto one = kWithin ? 1 : hidden_one<typename S::Scalar>();  // stages within vectors fill the multipliers
  FFBJAX_UNROLL
  for (int first = 0; first < N; first += kSome) {
    FFBJAX_UNROLL
    for (int i = first; i < first + kSome; ++i) v[i] = get(i);
    if constexpr (kWithin && !kAnyOrder) S::template stages<kSome>(v + first);
    among_vectors<kSome, min(R, kSome)>(v + first, one);
    if constexpr (kWithin && kAnyOrder) S::template stages<kSome>(v + first);
  }
  among_vectors<N, R, kSome>(v, one);
}

// The stages at distances `distance` to `distance` * R / 2, for the first `columns` of each of `groups`
// runs of `distance` * R elements.
template <class S, int R, bool kScaled, class T = typename S::Scalar>
void pass_columns(const T* src, T* dst, Index groups, Index distance, Index columns, T scale) {
  for (Index group = 0; group < groups; ++group, src += R * distance, dst += R * distance) {
    for (Index at = 0; at < columns; at += S::lanes) {
      typename S::V v[R];
      butterflies<S, R, R, false>(v, [&](int r) { return S::load(src + at + r * distance); });
      FFBJAX_UNROLL
      for (int r = 0; r < R; ++r) S::store(dst + at + r * distance, kScaled ? v[r] * scale : v[r]);
    }
  }
}

// The same for any number of columns and 2^bits vectors.
template <class S, class T = typename S::Scalar>
void pass(const T* src, T* dst, int bits, Index groups, Index distance, Index columns, T scale) {
  const Index whole = columns / S::lanes * S::lanes;
  with_radix<8>(bits, [&](auto radix) {
    if (scale == 1) pass_columns<S, radix, false>(src, dst, groups, distance, whole, scale);
    else pass_columns<S, radix, true>(src, dst, groups, distance, whole, scale);
    if (whole == columns) return;
    pass_columns<Simd<T, 1>, radix, true>(src + whole, dst + whole, groups, distance, columns - whole, scale);
  });
}

// The stages from `distance` up to span / 2, on `size` elements that are in the cache. Passes take up to
// eight vectors: sixteen spill AVX2's registers, and a page apart they overfill a cache set.
template <class S, class T = typename S::Scalar>
void passes(const T* src, T* dst, Index size, Index distance, Index span, T scale) {
  do {
    const int stages = log2(span) - log2(distance), bits = stages == 4 ? 2 : min(stages, 3);
    const Index next = distance << bits;
    pass<S>(src, dst, bits, size / next, distance, distance, next == span ? scale : 1);
    src = dst, distance = next;
  } while (distance < span);
}

// For rows of up to kWithWeights vectors, a reader can give it a `bias` to add.
template <class Read, class = void>
constexpr bool kHasBias = false;
template <class Read>
constexpr bool kHasBias<Read, std::void_t<decltype(Read::bias)>> = true;

// The first pass, on dst[at, end) as runs of R vectors. Meanwhile it fetches the same part of `ahead`, if given, into
// the second-level cache.
template <class S, int R, bool kAnyOrder = false, int N = max(R, kAnyOrder ? kWithWeights<S> : 8), class Read,
          class T = typename S::Scalar>
void head(const Read& given, T* dst, Index at, Index end, const void* ahead = nullptr) {
  const Read read = given;  // a copy, which stores cannot alias
  // Runs of fewer than eight vectors are whole rows. Longer ones need not be, so each asks the reader afresh.
  constexpr int kSpan = max(R, 8);
  for (; at + N * S::lanes <= end; at += N * S::lanes) {
    if (ahead) prefetch(static_cast<const T*>(ahead) + at, N * S::lanes);
    typename S::V v[N];
    const auto first = read.from(at), last = read.from(at + (N - 1) / kSpan * kSpan * S::lanes);
    butterflies<S, N, R, true, kAnyOrder>(
        v, [&](int i) { return (i < kSpan ? first : last)(i % kSpan / R * R * S::lanes, i % R * S::lanes); });
    if constexpr (kHasBias<Read> && R <= kWithWeights<S>) {
      if (read.bias) {
        FFBJAX_UNROLL
        for (int i = 0; i < N; ++i) v[i] += S::load(read.bias + i % R * S::lanes);
      }
    }
    FFBJAX_UNROLL
    for (int i = 0; i < N; ++i) S::store(dst + at + i * S::lanes, read.finish(v[i]));
  }
  if constexpr (N > R) head<S, R, kAnyOrder, R>(given, dst, at, end);
}

// The plainest reader for a head: from(at)(row, i) is the vector at `at + row + i`, where `row` is a
// whole number of rows. finish() sees each result.
template <class S, bool kScaled = false, class T = typename S::Scalar>
struct Copy {
  const T* src;
  T scale = 1;
  FFBJAX_INLINE auto from(Index at) const {
    return [start = src + at](Index row, Index i) { return S::load(start + row + i); };
  }
  FFBJAX_INLINE auto finish(typename S::V v) const { return kScaled ? v * scale : v; }
};

// Transforms dst[begin, end) as runs of `span` elements, from stage `distance` up. It splits the runs
// until they fit the cache, where block(begin, end, span, scale) takes over.
template <class S, class Block, class T = typename S::Scalar>
void blocked(T* dst, Index begin, Index end, Index distance, Index span, T scale, const Block& block) {
  constexpr Index kBlock = kBlockBytes / sizeof(T);
  if (span <= kBlock || span <= 8 * distance) {
    const Index step = end - begin <= kBlock ? kBlock : max(1, kBlock / span) * span;
    for (Index at = begin; at < end; at += step) block(at, min(at + step, end), span, scale);
    return;
  }
  const Index part = span / 8;
  for (Index at = begin; at < end; at += span) {
    blocked<S>(dst, at, at + span, distance, part, T(1), block);
    pass<S>(dst + at, dst + at, 3, 1, part, part, scale);
  }
}

// Transforms `size` elements as rows of `length`, at least kLeast vectors long. Only rows that take more
// than the head can be scaled here: for the others that is up to the reader.
template <class S, bool kAnyOrder = false, int kLeast = 1, class Read, class T = typename S::Scalar>
void transform_rows(const Read& read, T* dst, Index size, Index length, T scale = 1, const void* ahead = nullptr) {
  blocked<S>(dst, 0, size, 1, length, scale, [&](Index begin, Index end, Index span, T block_scale) {
    const int stages = log2(span / S::lanes);
    // With 32 registers, two passes of sixteen vectors do a whole block.
    const bool sixteens = kTogether<S> == 16 && stages == 8;
    const int bits = stages <= 4 ? stages : stages % 3 == 1 || sixteens ? 4 : 3;
    with_radix<16, kLeast>(bits, [&](auto radix) { head<S, radix, kAnyOrder>(read, dst, begin, end, ahead); });
    T* const block = dst + begin;
    const Index done = Index{S::lanes} << bits;
    if (sixteens) pass_columns<S, 16, true>(block, block, (end - begin) / span, done, done, block_scale);
    else if (done < span) passes<S>(block, block, end - begin, done, span, block_scale);
  });
}

// The stages at the given distances, all less than a vector.
template <class S, class T = typename S::Scalar>
void within_vectors(const T* src, T* dst, Index size, Index distances, T scale) {
  constexpr int N = 4;
  const auto step = [&](const T* from, T* to) {
    typename S::V v[N];
    for (int i = 0; i < N; ++i) v[i] = S::load(from + i * S::lanes);
    S::template stages<N>(v, distances);
    for (int i = 0; i < N; ++i) S::store(to + i * S::lanes, v[i] * scale);
  };
  Index at = 0;
  for (; at + N * S::lanes <= size; at += N * S::lanes) step(src + at, dst + at);
  if (at == size) return;
  T rest[N * S::lanes] = {};
  std::memcpy(rest, src + at, (size - at) * sizeof(T));
  step(rest, rest);
  std::memcpy(dst + at, rest, (size - at) * sizeof(T));
}

// dst = scale * H @ src along the middle axis of [size / (length * inner), length, inner].
template <class T>
void transform(const T* src, T* dst, Index size, Index length, Index inner, T scale) {
  using S = Widest<T>;
  const Index span = length * inner;
  if (inner == 1 && span >= S::lanes) {
    if (span > 16 * S::lanes)
      return transform_rows<S>(Copy<S>{src}, dst, size, span, scale, src + kBlockBytes / sizeof(T));
    return with_radix(log2(span / S::lanes),
                      [&](auto radix) { head<S, radix>(Copy<S, true>{src, scale}, dst, 0, size); });
  }
  blocked<S>(dst, 0, size, inner, span, scale, [&](Index begin, Index end, Index part, T block_scale) {
    const Index count = end - begin, done = min(part, S::lanes);
    if (inner >= S::lanes || S::lanes % inner) {
      return passes<S>(src + begin, dst + begin, count, inner, part, block_scale);
    }
    within_vectors<S>(src + begin, dst + begin, count, done - inner, done == part ? block_scale : 1);
    if (done < part) passes<S>(dst + begin, dst + begin, count, done, part, block_scale);
  });
}

}  // namespace
}  // namespace ffbjax
