// Vectors of any width, from the compiler's vector extensions: one source for every instruction set.
//
// The core is compiled once per instruction set, so all of it has internal linkage. Otherwise the
// linker could hand one variant's inline function to another.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#define FFBJAX_INLINE inline __attribute__((always_inline))
#define FFBJAX_UNROLL _Pragma("GCC unroll 16")

namespace ffbjax {
namespace {

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a < b ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr int log2(Index power) { return __builtin_ctzll(power); }

// Elements in a cache line.
template <class T>
constexpr Index kLine = 64 / sizeof(T);

// Asks for memory that is wanted soon. It need not exist.
template <class T>
FFBJAX_INLINE void prefetch(const T* from, Index size) {
  FFBJAX_UNROLL
  for (Index at = 0; at < size; at += kLine<T>) __builtin_prefetch(from + at, 0, 2);
}

// Arrays that are read together are kept a cache line more than a power of two apart, or they would
// all fall in the same cache sets.
template <class T>
constexpr Index padded(Index size) {
  return size + kLine<T>;
}

template <class T, int W>
struct Vector {
  typedef T type __attribute__((vector_size(sizeof(T) * W)));
};
template <class T>
struct Vector<T, 1> {
  using type = T;
};

// W lanes of T. W = 1 is plain scalar code, for whatever fills no vector.
template <class T, int W>
struct Simd {
  using Scalar = T;
  using V = typename Vector<T, W>::type;
  using Bits = typename Vector<std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>, W>::type;
  using Lanes = std::make_integer_sequence<int, W>;
  static constexpr int lanes = W;
#ifdef __aarch64__
  static constexpr int registers = sizeof(V) >= 16 ? 32 : 16;  // the layouts for 32 need whole vectors
#else
  static constexpr int registers = sizeof(V) == 64 ? 32 : 16;
#endif

  struct __attribute__((packed, may_alias)) Unaligned {
    V v;
  };
  static FFBJAX_INLINE V load(const T* from) { return reinterpret_cast<const Unaligned*>(from)->v; }
  static FFBJAX_INLINE void store(T* to, V v) { reinterpret_cast<Unaligned*>(to)->v = v; }
  static FFBJAX_INLINE V splat(T x) { return x - V{}; }

  // `negative` where x has its sign bit, else `positive`. AVX2 has one instruction for that, where x < 0
  // takes two. AVX-512 would go through a mask register, which is slower than a shift.
  static FFBJAX_INLINE V by_sign(V x, V negative, V positive) {
    if constexpr (W == 1) {
      return x < 0 ? negative : positive;
    } else if constexpr (sizeof(V) == 64) {
      const Bits sign = (Bits)x >> (8 * sizeof(T) - 1);
      return (V)((sign & (Bits)negative) | (~sign & (Bits)positive));
    } else {
      return (Bits)x < 0 ? negative : positive;
    }
  }

  // The given lanes of a followed by b.
  template <int... I>
  static FFBJAX_INLINE V pick(V a, V b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, Bits{I...});
#endif
  }

  // Lane i takes lane i ^ D.
  template <int D, int... I>
  static FFBJAX_INLINE V swap(V v, std::integer_sequence<int, I...>) {
    if constexpr (D == 0) return v;
    else return pick<(I ^ D)...>(v, v);
  }

  // The sum of the lanes.
  template <int D = W / 2>
  static FFBJAX_INLINE T sum(V v) {
    if constexpr (D) return sum<D / 2>(v + swap<D>(v, Lanes{}));
    else return v[0];
  }

  // Swaps the off-diagonal D x D blocks of a pair of rows.
  template <int D, int... I>
  static FFBJAX_INLINE void exchange(V& a, V& b, std::integer_sequence<int, I...>) {
    const V upper = pick<(I & D ? W + I - D : I)...>(a, b);
    b = pick<(I & D ? W + I : I + D)...>(a, b);
    a = upper;
  }

  // `by_sign`, between the even elements of the two vectors at `pairs` and the odd ones.
  template <int... I>
  static FFBJAX_INLINE V by_sign_of_pairs(V x, const T* pairs, std::integer_sequence<int, I...> all) {
    V a = load(pairs), b = load(pairs + W);
    if constexpr (sizeof(V) == 32) {  // AVX2 picks from two vectors quickly only within their halves
      exchange<W / 2>(a, b, all);
      constexpr auto even = [](int i) { return (i & W / 4 ? W : 0) + (i & W / 2) + i % (W / 4) * 2; };
      return by_sign(x, pick<even(I)...>(a, b), pick<even(I) + 1 ...>(a, b));
    } else {
      return by_sign(x, pick<2 * I...>(a, b), pick<2 * I + 1 ...>(a, b));
    }
  }

  // Transposes W vectors.
  template <int D = 1>
  static FFBJAX_INLINE void transpose(V* v) {
    if constexpr (D < W) {
      FFBJAX_UNROLL
      for (int i = 0; i < W; ++i) {
        if (!(i & D)) exchange<D>(v[i], v[i + D], Lanes{});
      }
      transpose<2 * D>(v);
    }
  }

  // The butterflies between lanes D apart.
  template <int D, int... I>
  static FFBJAX_INLINE V stage(V v, std::integer_sequence<int, I...> all) {
    return swap<D>(v, all) + V{T(I & D ? -1 : 1)...} * v;
  }

  // The butterflies within each of N vectors, at each distance whose bit is set in `distances`.
  template <int N, int D = 1>
  static FFBJAX_INLINE void stages(V* v, Index distances = W - 1) {
    if constexpr (D < W) {
      if (distances & D) {
        FFBJAX_UNROLL
        for (int i = 0; i < N; ++i) v[i] = stage<D>(v[i], Lanes{});
      }
      stages<N, 2 * D>(v, distances);
    }
  }
};

template <class T>
using Widest = Simd<T, FFBJAX_VECTOR_BYTES / sizeof(T)>;

}  // namespace
}  // namespace ffbjax
