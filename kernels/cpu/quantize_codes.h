// Numbers to packed codes and back, for a piece of one run. See Codebook for the layout.
#pragma once

#include "levels.h"

namespace ffbjax {
namespace {

class Coder {
  using S = Widest<float>;
  using V = S::V;
  using Bits = S::Bits;
  static constexpr int W = S::lanes;
  using Bytes = Vector<std::uint8_t, W>::type;
  using Shorts = Vector<std::uint16_t, W>::type;

 public:
  static constexpr Index kPiece = 2048;  // the most numbers in one call

  struct Sums {
    float products;  // of each number and its level
    float squares;   // of the levels
  };

  explicit Coder(const Codebook& codebook) : bits_(codebook.bits) {
    const int count = 1 << (bits_ - 1);
    std::memcpy(levels_, codebook.levels, count * sizeof(float));
    for (int nodes = 1; nodes < count; nodes *= 2) {
      for (int node = 0; node < nodes; ++node) {
        const int above = (2 * node + 1) * count / (2 * nodes);
        edges_[nodes + node] = (levels_[above - 1] + levels_[above]) / 2;
      }
    }
  }

  // Packs the code of the level nearest to each of unit * y.
  Sums encode(const float* y, Index size, float unit, std::uint8_t* packed) const {
    Sums sums;
    with_bits(bits_, [&](auto bits) { sums = encode<bits>(y, size, unit, packed); });
    return sums;
  }

  // y = scale * each code's level.
  void decode(const std::uint8_t* packed, Index size, float scale, float* y) const {
    with_bits(bits_, [&](auto bits) { decode<bits>(packed, size, scale, y); });
  }

  static float sum_of_squares(const float* y, Index size) {
    V sums[2] = {};
    Index at = 0;
    const auto add = [&](int i, V v) { sums[i] += v * v; };
    for (; at + 2 * W <= size; at += 2 * W) add(0, S::load(y + at)), add(1, S::load(y + at + W));
    for (; at < size; at += W) add(0, before(size, at) ? S::load(y + at) : V{});
    return S::sum(sums[0] + sums[1]);
  }

  // These functions read whole vectors, so an array of numbers needs this many more after its end.
  static constexpr Index kSlack = W;

 private:
  // Which lanes of the vector at `at` come before `size`.
  static FFBJAX_INLINE Bits before(Index size, Index at) { return lane_numbers<S>(S::Lanes{}) < int(size - at); }

  static FFBJAX_INLINE Bytes low_bytes(Bits words) {
#if defined(__AVX512F__) && FFBJAX_VECTOR_BYTES == 64
    return (Bytes)_mm512_cvtepi32_epi8((__m512i)words);  // GCC takes four instructions
#else
    return __builtin_convertvector(__builtin_convertvector(words, Shorts), Bytes);
#endif
  }

  // A binary search among K levels, of which `index` has already narrowed it to one in kNodes.
  template <int K, int kNodes = 1>
  FFBJAX_INLINE Bits nearest(V size, Bits index = Bits{}) const {
    if constexpr (kNodes == K) {
      return index;
    } else {
      const Bits lower = index + index;
      return nearest<K, 2 * kNodes>(size, size > look_up<kNodes>(edges_ + kNodes, index) ? lower + 1 : lower);
    }
  }

  // The low `width` bits of every `period`.
  static constexpr std::uint64_t fields(int width, int period) {
    const std::uint64_t one = (std::uint64_t{1} << width) - 1;
    return period == 64 ? one : one * (~std::uint64_t{0} / ((std::uint64_t{1} << period) - 1));
  }

  // Eight codes, a byte each, to and from the low B bytes: pairs close up, then pairs of pairs, and so on.
  template <int B, int N = 1>
  static FFBJAX_INLINE std::uint64_t squeeze(std::uint64_t word) {
    constexpr std::uint64_t kLow = fields(N * B, 16 * N);
    word = (word & kLow) | (word >> N * (8 - B) & kLow << N * B);
    if constexpr (N < 4) return squeeze<B, 2 * N>(word);
    else return word;
  }
  template <int B, int N = 4>
  static FFBJAX_INLINE std::uint64_t spread(std::uint64_t word) {
    constexpr std::uint64_t kLow = fields(N * B, 16 * N);
    word = (word & kLow) | (word & kLow << N * B) << N * (8 - B);
    if constexpr (N > 1) return spread<B, N / 2>(word);
    else return word;
  }

  template <int B>
  __attribute__((noinline)) Sums encode(const float* y, Index size, float unit, std::uint8_t* packed) const {
    constexpr int K = 1 << (B - 1);
    alignas(64) std::uint64_t codes[kPiece / 8];
    codes[(size - 1) / 8] = 0;
    V products{}, squares{};
    const auto add = [&](Index at, Bits inside) {
      const V v = inside ? S::load(y + at) : V{}, magnitude = (V)((Bits)v & 0x7fffffff);
      const Bits index = nearest<K>(magnitude * unit);
      const V level = inside ? look_up<K>(levels_, index) : V{};
      products += magnitude * level, squares += level * level;
      const Bytes code = low_bytes(v < 0 ? index + K : index);
      std::memcpy(reinterpret_cast<std::uint8_t*>(codes) + at, &code, W);
    };
    for (Index at = 0; at + W <= size; at += W) add(at, ~Bits{});
    if (size % W) add(size / W * W, before(size, size / W * W));
    const Index groups = size / 8, rest = ceil_div(size % 8 * B, 8);
    for (Index i = 0; i < groups + (rest > 0); ++i) codes[i] = squeeze<B>(codes[i]);
    for (Index i = 0; i < groups; ++i) std::memcpy(packed + i * B, codes + i, B);
    if (rest) std::memcpy(packed + groups * B, codes + groups, rest);
    return {S::sum(products), S::sum(squares)};
  }

  template <int B>
  __attribute__((noinline)) void decode(const std::uint8_t* packed, Index size, float scale, float* y) const {
    constexpr int K = 1 << (B - 1);
    alignas(64) std::uint64_t codes[kPiece / 8];
    const Index bytes = ceil_div(size * B, 8), groups = ceil_div(size, max(W, 8)) * max(W, 8) / 8;
    Index group = 0;
    for (; group * B + 8 <= bytes; ++group) std::memcpy(codes + group, packed + group * B, 8);
    for (; group < groups; ++group) {
      std::uint64_t word = 0;
      for (Index i = min(bytes, (group + 1) * B); i-- > group * B;) word = word << 8 | packed[i];
      codes[group] = word;
    }
    for (Index i = 0; i < groups; ++i) codes[i] = spread<B>(codes[i]);
    for (Index at = 0; at < size; at += W) {
      Bytes narrow;
      std::memcpy(&narrow, reinterpret_cast<std::uint8_t*>(codes) + at, W);
      const Bits code = __builtin_convertvector(__builtin_convertvector(narrow, Shorts), Bits);
      const V level = look_up<K>(levels_, code & (K - 1)) * scale, v = code >= K ? -level : level;
      if (at + W <= size) S::store(y + at, v);
      else std::memcpy(y + at, &v, (size - at) * sizeof(float));
    }
  }

  int bits_;
  float levels_[128] = {};
  float edges_[128] = {};  // between the levels, as a binary heap
};

}  // namespace
}  // namespace ffbjax
