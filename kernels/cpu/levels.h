// The levels that packed codes stand for, a vector at a time, straight from the bytes.
#pragma once

#include "partial.h"
#include "rotation_job.h"

namespace ffbjax {
namespace {

// Calls f with the constant `bits`, from 1 to 8.
template <int B = 1, class F>
FFBJAX_INLINE void with_bits(int bits, F f) {
  if constexpr (B < 8) {
    if (bits > B) return with_bits<B + 1>(bits, f);
  }
  f(std::integral_constant<int, B>{});
}

// table[index % K]. A few permutes beat a load for each lane. For indices from K up, a short table must repeat.
template <int K, class S = Widest<float>>
FFBJAX_INLINE typename S::V look_up(const float* table, typename S::Bits index) {
  constexpr int W = S::lanes;
  if constexpr (K == 1) {
    return S::splat(*table);
#if defined(__AVX512F__) && FFBJAX_VECTOR_BYTES == 64
  } else if constexpr (K == 2 * W) {
    return _mm512_permutex2var_ps(S::load(table), (__m512i)index, S::load(table + W));
#endif
  } else if constexpr (K > W && K <= 8 * W && W > 4) {
    return (index & K / 2) == 0 ? look_up<K / 2>(table, index) : look_up<K / 2>(table + K / 2, index);
  } else if constexpr (K <= W && W > 4) {
    return permute<S>(S::load(table), index);
  } else {
    typename S::V found;
    FFBJAX_UNROLL
    for (int i = 0; i < W; ++i) found[i] = table[index[i] & (K - 1)];
    return found;
  }
}

// For codes of B bits. It reads up to four bytes past a vector's codes.
template <int B>
class Levels {
  using S = Widest<float>;
  using V = S::V;
  using Bits = S::Bits;
  using Words = Vector<std::uint32_t, S::lanes>::type;
  static constexpr int W = S::lanes, kCodes = 1 << B;
  static constexpr int kInAWord = min(W, B <= 2 ? 16 : B <= 4 ? 8 : 4);
  // One broadcast of eight bytes then serves, and the lanes take the codes of its two words in turn.
  static constexpr bool kAlternate = W == 16 && B == 4;

 public:
  explicit Levels(const Codebook& codebook) {
    for (int i = 0; i < max(kCodes, W); ++i) table_[i] = (i & kCodes / 2 ? -1 : 1) * codebook.levels[i % (kCodes / 2)];
  }

  // Which of a vector's codes a lane holds.
  static constexpr int code_in(int lane) { return kAlternate ? lane / 2 + lane % 2 * 8 : lane; }

  // Puts a vector of numbers in the lanes' order, or back.
  static FFBJAX_INLINE V arranged(V v) { return reorder<false>(v, S::Lanes{}); }
  static FFBJAX_INLINE V restored(V v) { return reorder<true>(v, S::Lanes{}); }

  // Those of a run's codes from `vector` * W on.
  FFBJAX_INLINE V operator()(const std::uint8_t* run, Index vector) const {
    const Words codes = unpack(run + (std::size_t(vector) * (W * B) >> 3), vector * (W * B) & 7, S::Lanes{});
    if constexpr (kCodes <= W || W == 4) return look_up<kCodes>(table_, (Bits)codes);
    else return (V)((Words)look_up<kCodes / 2>(table_, (Bits)codes) ^ codes >> (B - 1) << 31);
  }

 private:
  // Each lane's code, below other bits.
  template <int... I>
  static FFBJAX_INLINE Words unpack(const std::uint8_t* bytes, int skip, std::integer_sequence<int, I...>) {
    if constexpr (kAlternate) {
      std::uint64_t both;
      std::memcpy(&both, bytes, 8);
      return (Words)(Vector<std::uint64_t, W / 2>::type{} + both) >> Words{I / 2 * B...};
    } else {
      Words words{};
      FFBJAX_UNROLL
      for (int first = 0; first < W; first += kInAWord) {
        std::uint32_t word;
        std::memcpy(&word, bytes + first * B / 8, 4);
        words = Bits{I...} >= first ? Words{} + (word >> skip) : words;
      }
      return words >> Words{(I % kInAWord * B + I / kInAWord * kInAWord * B % 8)...};
    }
  }

  template <bool kBack, int... I>
  static FFBJAX_INLINE V reorder(V v, std::integer_sequence<int, I...>) {
    return S::pick<(kBack && kAlternate ? I % 8 * 2 + I / 8 : code_in(I))...>(v, v);
  }

  alignas(64) float table_[max(kCodes, W)];
};

}  // namespace
}  // namespace ffbjax
