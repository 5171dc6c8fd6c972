// Vectors whose lanes are chosen at run time. These lean on x86 where the vector extensions have no word for it.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "simd.h"

namespace ffbjax {
namespace {

template <class S, int... I>
FFBJAX_INLINE auto lane_numbers(std::integer_sequence<int, I...>) {
  return typename S::Bits{I...};
}

// Lane i takes lane from[i], modulo their number.
template <class S>
FFBJAX_INLINE auto permute(typename S::V v, typename S::Bits from) {
#ifdef __clang__
  typename S::V result;
  for (int i = 0; i < S::lanes; ++i) result[i] = v[from[i] & (S::lanes - 1)];
  return result;
#else
  return __builtin_shuffle(v, from);
#endif
}

// The first `count` lanes, up to all. No memory past them is touched, and the other lanes load as zeros.
template <class S>
class Partial {
  using T = typename S::Scalar;
  using V = typename S::V;

 public:
  explicit Partial(Index count) : count_(int(count)) {}

  FFBJAX_INLINE V load(const T* from) const {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_ps((1 << words()) - 1, from);
#endif
#ifdef __AVX2__
    if constexpr (sizeof(V) == 32) {
      const __m256i wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(words()), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
      return (V)_mm256_maskload_ps(reinterpret_cast<const float*>(from), wanted);
    }
#endif
    return each_lane(from, typename S::Lanes{});
  }

  FFBJAX_INLINE void store(T* to, V v) const {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_ps(to, (1 << words()) - 1, (__m512)v);
#endif
    std::memcpy(to, &v, count_ * sizeof(T));  // AVX2's masked store is slower than this on AMD's processors
  }

 private:
  int words() const { return count_ * int(sizeof(T) / 4); }

  template <int... I>
  FFBJAX_INLINE V each_lane(const T* from, std::integer_sequence<int, I...>) const {
    return V{(I < count_ ? from[I] : T(0))...};
  }

  int count_;
};

}  // namespace
}  // namespace ffbjax
