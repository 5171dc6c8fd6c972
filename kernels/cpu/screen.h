// A lower bound on each row's cost, from products of bytes. Only the rows that it cannot rule out need floats.
//
// With the query q = q̃ + δq and the levels l = l̃ + δl, where q̃ and l̃ are multiples of bytes,
// q · l ≤ q̃ · l̃ + |q̃| |δl| + |δq| |l|. The squares of the levels, rounded down, bound |l| on both sides.
#pragma once

#include <cmath>

#include "butterflies.h"
#include "coded_rows.h"

#if (FFBJAX_VECTOR_BYTES == 64 && defined(__AVX512BW__)) || (FFBJAX_VECTOR_BYTES == 32 && defined(__AVX2__))
#define FFBJAX_SCREENS

namespace ffbjax {
namespace {

// What the vector extensions have no word for. A quarter is 16 bytes of a vector, whatever its width.
struct Bytes {
  using V = Floats::Bits;

  static FFBJAX_INLINE __m128i quarter(const std::uint8_t* from) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  }

#if FFBJAX_VECTOR_BYTES == 64
  static bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
  static FFBJAX_INLINE V look_up(V table, V index) { return (V)_mm512_shuffle_epi8((__m512i)table, (__m512i)index); }
  static FFBJAX_INLINE V dots(V a, V b) {
    return (V)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), _mm512_set1_epi16(1));
  }
  // A quarter from every fourth row.
  static FFBJAX_INLINE V gather(const std::uint8_t* const* rows, Index at) {
    __m512i v = _mm512_inserti32x4(_mm512_castsi128_si512(quarter(rows[0] + at)), quarter(rows[4] + at), 1);
    return (V)_mm512_inserti32x4(_mm512_inserti32x4(v, quarter(rows[8] + at), 2), quarter(rows[12] + at), 3);
  }
  static FFBJAX_INLINE unsigned not_above(Floats::V a, Floats::V b) { return _mm512_cmp_ps_mask(a, b, _CMP_NGT_UQ); }
  static FFBJAX_INLINE Floats::V sqrt(Floats::V a) { return _mm512_sqrt_ps(a); }
#else
  static bool has_vnni() { return false; }
  static FFBJAX_INLINE V look_up(V table, V index) { return (V)_mm256_shuffle_epi8((__m256i)table, (__m256i)index); }
  static FFBJAX_INLINE V dots(V a, V b) {
    return (V)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
  }
  static FFBJAX_INLINE V gather(const std::uint8_t* const* rows, Index at) {
    return (V)_mm256_set_m128i(quarter(rows[4] + at), quarter(rows[0] + at));
  }
  static FFBJAX_INLINE unsigned not_above(Floats::V a, Floats::V b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NGT_UQ));
  }
  static FFBJAX_INLINE Floats::V sqrt(Floats::V a) { return _mm256_sqrt_ps(a); }
#endif

  // Adds to each word the products of a's four unsigned bytes and b's signed ones. Without VNNI, a pair of
  // products must fit 16 bits.
  template <bool kVnni>
  static FFBJAX_INLINE V add_dots(V sum, V a, V b) {
    if constexpr (kVnni && sizeof(V) == 64) asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else sum += dots(a, b);
    return sum;
  }

  // The indices that give each word of a quarter three of its bytes.
  template <int... I>
  static FFBJAX_INLINE V threes(std::integer_sequence<int, I...>) {
    return V{(0x020100 + I % 4 * 0x030303)...};
  }

  // Transposes the four words of each quarter among four vectors.
  template <int... I>
  static FFBJAX_INLINE void transpose(V* v, std::integer_sequence<int, I...>) {
    using W = Widest<std::int32_t>;
    for (int round = 0; round < 2; ++round) {
      const V a = v[0], b = v[1], c = v[2], d = v[3];
      const auto low = [](V x, V y) { return W::pick<(I / 4 * 4 + I % 4 / 2 + I % 2 * kLanes)...>(x, y); };
      const auto high = [](V x, V y) { return W::pick<(I / 4 * 4 + I % 4 / 2 + I % 2 * kLanes + 2)...>(x, y); };
      v[0] = low(a, c), v[1] = high(a, c), v[2] = low(b, d), v[3] = high(b, d);
    }
  }
};

// For rows of one run, whose codes fit in half a byte. A *plane* holds four levels of each row, a row to a lane.
template <int B, bool kVnni>
class Screen {
  using S = Floats;
  using Words = Widest<std::int32_t>;
  using V = Words::V;
  static constexpr int kInANibble = 4 / B, kPlanes = 2 * kInANibble;  // for each word of codes
  static constexpr int kWordBits = 8 * kInANibble * B;                // of the packed row, in such a word
  static constexpr int kVectors = kWithWeights<S> / 4, kRows = kVectors * kLanes;
  static constexpr int kZero = kVnni ? 128 : 64;
  static constexpr float kRounding = 1e-5f;  // covers that of the floats, here and in the costs

 public:
  Screen(const Part<B>& part, bool euclidean)
      : part_(part),
        euclidean_(euclidean),
        words_(ceil_div(part.size * B, kWordBits)),
        planes_(1, ceil_div(words_, 4) * 4 * kPlanes * kRows),
        bytes_(1, ceil_div(part.count, 4) * 4 * words_ * kPlanes) {
    round_levels(part.job.codebook.levels);
  }

  explicit operator bool() const { return planes_ && bytes_; }

  // Rounds the part's rotated vectors.
  void prepare() {
    std::memset(bytes_[0], 0, ceil_div(part_.count, 4) * 4 * words_ * kPlanes * 4);
    for (Index vector = 0; vector < part_.count; ++vector) {
      const float* const own = part_.rotated(vector);
      S::V top{}, squares{}, errors{}, sums{};
      for (Index at = 0; at < part_.size; at += kLanes) {
        const S::V x = S::load(own + at), size = x < 0 ? -x : x;
        top = size > top ? size : top, squares += x * x;
      }
      float step = 1e-30f;
      for (int i = 0; i < kLanes; ++i) step = top[i] / 127 > step ? top[i] / 127 : step;
      auto* const bytes = reinterpret_cast<std::int8_t*>(bytes_[0] + vector * words_ * kPlanes);
      for (Index at = 0; at < part_.size; at += kLanes) {
        const S::V x = Levels<B>::restored(S::load(own + at)) / step;
        const V rounded = __builtin_convertvector(x + (x < 0 ? -0.5f : 0.5f), V);
        const S::V back = __builtin_convertvector(rounded, S::V);
        errors += (x - back) * (x - back), sums += back;
        for (Index i = at; i < min(at + kLanes, part_.size); ++i) {
          bytes[(i / (4 * kPlanes) * kPlanes + i % kPlanes) * 4 + i / kPlanes % 4] = std::int8_t(rounded[i - at]);
        }
      }
      const float length = std::sqrt(S::sum(squares)), error = step * std::sqrt(S::sum(errors)) + kRounding * length;
      queries_[vector] = {step * step_, std::int32_t(S::sum(sums)) * -kZero, (length + error) * level_error_, error,
                          euclidean_ ? S::sum(squares) * (1 - kRounding) : 0};
    }
  }

  // Calls offer(vector, row) unless the row surely costs more than worst(vector).
  template <class Worst, class Offer>
  void run(const Stretch& stretch, Worst worst, Offer offer) {
    for (Index row = 0; row < stretch.count; row += kRows) {
      if (part_.count == 1) {
        V sums[1][kVectors];
        for (int i = 0; i < kVectors; ++i) sums[0][i] = expand<true>(stretch, row + i * kLanes, i);
        sift(sums, stretch, row, 0, worst, offer);
        continue;
      }
      for (int i = 0; i < kVectors; ++i) expand<false>(stretch, row + i * kLanes, i);
      for (Index vector = 0; vector < part_.count; vector += 4) multiply(stretch, row, vector, worst, offer);
    }
  }

 private:
  // Its product with levels l is at most step * (that of the bytes + start) + spare + error * |l|.
  struct Query {
    float step;
    std::int32_t start;
    float spare, error, own_cost;
  };

  // The cost is at least own_cost - gain * the product, plus the query's own cost.
  struct Rows {
    S::V gain, length, own_cost;
  };

  // Takes the step that rounds them best.
  void round_levels(const float* levels) {
    constexpr int kHalf = 1 << (B - 1);
    float least = INFINITY;
    for (int top = kZero - 1; top >= kZero * 3 / 4; --top) {
      float step = levels[kHalf - 1] / top, error = 0;
      for (int i = 0; i < kHalf; ++i)
        error = std::fmax(error, std::fabs(std::round(levels[i] / step) * step - levels[i]));
      if (error < least) least = error, step_ = step;
    }
    level_error_ = least * std::sqrt(float(part_.size));
    square_step_ = kInANibble * levels[kHalf - 1] * levels[kHalf - 1] / 255.5f;
    for (int i = 0; i < 4 * kLanes; ++i) {
      float squares = 0;
      for (int place = 0; place < kInANibble; ++place) {
        const int code = i % 16 >> place * B & (2 * kHalf - 1);
        const float level = code & kHalf ? -levels[code - kHalf] : levels[code];
        tables_[place][i] = std::uint8_t(kZero + std::round(level / step_));
        squares += level * level;
      }
      tables_[kInANibble][i] = std::uint8_t(squares / square_step_);
    }
    padding_ = (words_ * kWordBits / B - part_.size) * levels[0] * levels[0];
  }

  // Fills one vector of each plane, from the rows from `row` on. With `kOneQuery` it returns their products with that
  // instead. The bits after a row's last code count as zeros.
  template <bool kOneQuery>
  __attribute__((noinline)) V expand(const Stretch& stretch, Index row, int place) {
    V tables[kInANibble + 1], squares[2] = {}, sums[2][kInANibble] = {};
    const std::int32_t* query = bytes_[0];
    std::memcpy(tables, tables_, sizeof tables);
    const std::uint8_t* const* const rows = stretch.rows + row;
    std::int32_t* to = planes_[0] + place * kLanes;
    const auto add_word = [&](V word) __attribute__((always_inline)) {
      if constexpr (B == 3) {  // each code moves to a half byte of its own, with a bit above it that no table heeds
        word = (word & 0xfff) | (word << 4 & ~0xfff);
        word = (word & 0x003f003f) | (word << 2 & ~0x003f003f);
        word = (word & 0x07070707) | (word << 1 & ~0x07070707);
      }
      for (int half = 0; half < 2; ++half) {
        const V nibbles = word >> 4 * half & 0x0f0f0f0f;
        FFBJAX_UNROLL
        for (int i = 0; i < kInANibble; ++i, to += kRows, ++query) {
          const V levels = Bytes::look_up(tables[i], nibbles);
          if constexpr (kOneQuery) sums[half][i] = Bytes::add_dots<kVnni>(sums[half][i], levels, V{} + *query);
          else Words::store(to, levels);
        }
        squares[half] =
            Bytes::add_dots<kVnni>(squares[half], Bytes::look_up(tables[kInANibble], nibbles), V{} + 0x01010101);
      }
    };
    const Index bits = part_.size * B;
    for (Index at = 0; 8 * at < bits; at += kWordBits / 2) {
      V words[4];
      for (int i = 0; i < 4; ++i) words[i] = Bytes::gather(rows + i, at);
      for (int i = 0; i < kLanes / 4; ++i) part_.fetch_next(rows[0] + at * kLanes + 64 * i);
      for (int i = 0; B == 3 && i < 4; ++i) words[i] = Bytes::look_up(words[i], Bytes::threes(Words::Lanes{}));
      Bytes::transpose(words, Words::Lanes{});
      if (8 * at + 4 * kWordBits <= bits) {
        for (int i = 0; i < 4; ++i) add_word(words[i]);
        continue;
      }
      FFBJAX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Index left = bits - 8 * at - kWordBits * i;
        if (left > 0) add_word(words[i] & std::int32_t((Index{1} << min(left, 32)) - 1));
      }
    }
    const S::V low = __builtin_convertvector(squares[0] + squares[1], S::V) * square_step_ - padding_;
    const S::V roots =
        Partial<S>(max(0, min(kLanes, stretch.count - row))).load(stretch.roots + min(row, stretch.count));
    const S::V scales = roots * roots;
    rows_[place] = {euclidean_ ? 2 * scales : scales, Bytes::sqrt(low + 8 * words_ * square_step_),
                    euclidean_ ? scales * low * scales * (1 - kRounding) : S::V{}};
    V total{};
    for (int i = 0; i < kInANibble; ++i) total += sums[0][i] + sums[1][i];
    return total;
  }

  template <class Worst, class Offer>
  __attribute__((noinline)) void multiply(const Stretch& stretch, Index row, Index vector, Worst worst, Offer offer) {
    constexpr int M = 4;
    const Index planes = words_ * kPlanes;
    const std::int32_t *const bytes = bytes_[0] + vector * planes, *from = planes_[0];
    V sums[M][kVectors] = {};
    for (Index plane = 0; plane < planes; ++plane, from += kRows) {
      V levels[kVectors];
      for (int i = 0; i < kVectors; ++i) levels[i] = Words::load(from + i * kLanes);
      FFBJAX_UNROLL
      for (int m = 0; m < M; ++m) {
        const V four = V{} + bytes[m * planes + plane];
        for (int i = 0; i < kVectors; ++i) sums[m][i] = Bytes::add_dots<kVnni>(sums[m][i], levels[i], four);
      }
    }
    sift(sums, stretch, row, vector, worst, offer);
  }

  // Offers the rows whose products with M queries leave a doubt.
  template <int M, class Worst, class Offer>
  FFBJAX_INLINE void sift(const V (&sums)[M][kVectors], const Stretch& stretch, Index row, Index vector, Worst worst,
                          Offer offer) {
    const Index count = min(M, part_.count - vector);
    float bounds[M][kRows];
    std::uint64_t doubtful[M] = {};
    FFBJAX_UNROLL
    for (int m = 0; m < M; ++m) {
      if (m >= count) continue;
      const Query& query = queries_[vector + m];
      const S::V limit = S::splat(worst(vector + m));
      FFBJAX_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const S::V product = __builtin_convertvector(sums[m][i] + query.start, S::V) * query.step +
                             (rows_[i].length * query.error + query.spare);
        const S::V bound = (rows_[i].own_cost + query.own_cost) - rows_[i].gain * product;
        S::store(bounds[m] + i * kLanes, bound);
        doubtful[m] |= std::uint64_t(Bytes::not_above(bound, limit)) << i * kLanes;
      }
    }
    for (Index m = 0; m < count; ++m) {
      for (std::uint64_t left = doubtful[m]; left; left &= left - 1) {
        const int i = __builtin_ctzll(left);
        if (row + i < stretch.count && !(bounds[m][i] > worst(vector + m))) offer(vector + m, row + i);
      }
    }
  }

  const Part<B>& part_;
  bool euclidean_;
  Index words_;  // of codes in a row
  const Scratch<std::int32_t> planes_, bytes_;
  float step_, level_error_, square_step_, padding_;
  alignas(64) std::uint8_t tables_[kInANibble + 1][4 * kLanes];  // by half byte: each code's level, then the squares
  Query queries_[Parts::kGroup];
  Rows rows_[kVectors];
};

}  // namespace
}  // namespace ffbjax
#endif
