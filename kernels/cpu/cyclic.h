// Multiplying by a large factor, most of which is a convolution, through an FFT. Each lane is a column.
//
// The FFT reduces a polynomial modulo x^size - i, and then modulo the two factors of that, and so on down to its
// values at the roots. So it needs no reordering, and one twiddle serves a whole block.
#pragma once

#include "butterflies.h"
#include "wht_job.h"

namespace ffbjax {
namespace {

template <class T>
class Cyclic {
  using S = Widest<T>;
  using V = typename S::V;
  static constexpr int W = S::lanes, kRadix = S::registers / 4;

  // The parts of Wht::factor, which may lie at any address.
  struct __attribute__((packed, may_alias)) Header {
    std::int32_t mark, size;
  };
  struct __attribute__((packed, may_alias)) Number {
    T re, im;
  };
  struct __attribute__((packed, may_alias)) Term {
    T weight;
    std::int16_t index, ends_row;
  };
  struct Complex {
    V re, im;
  };

 public:
  static bool describes(const std::uint8_t* factor) { return factor && *factor == kCyclicMark; }

  Cyclic(const std::uint8_t* factor, Index order)
      : order_(order),
        size_(reinterpret_cast<const Header*>(factor)->size),
        twiddles_(reinterpret_cast<const Number*>(factor + sizeof(Header))),
        spectrum_(twiddles_ + size_),
        inputs_(reinterpret_cast<const Term*>(spectrum_ + size_)) {}

  Index scratch_size() const { return (2 * size_ + order_) * W; }

  // Multiplies one vector of columns, in place.
  void apply(T* rows, Index pitch, T scale, T* slots) const {
    for (Index row = 0; row < order_; ++row) S::store(slots + (2 * size_ + row) * W, S::load(rows + row * pitch));
    const auto value = [=](const Term& term) { return T(term.weight) * S::load(slots + term.index * W); };
    const Term* term = inputs_;
    for (Index slot = 0; slot < 2 * size_; ++slot) S::store(slots + slot * W, value(*term++));
    convolve(slots, size_, 1);
    for (Index row = 0; row < order_; ++row) {
      V sum{};
      do sum += (value(term[0]) + value(term[1])) + (value(term[2]) + value(term[3])), term += 4;
      while (!term[-1].ends_row);
      S::store(rows + row * pitch, sum * scale);
    }
  }

 private:
  // Blocks are numbered as in a heap: the halves of block k are 2k and 2k + 1.
  void convolve(T* z, Index size, Index block) const {
    if (size == kRadix * kRadix) {
      pass<kRadix, true, false>(z, kRadix, block);
      for (int i = 0; i < kRadix; ++i) pass<kRadix, true, true>(z + i * kRadix * 2 * W, 1, block * kRadix + i);
      return pass<kRadix, false, true>(z, kRadix, block);
    }
    with_radix<kRadix, 2>((log2(size) - 1) % log2(kRadix) + 1, [&](auto radix) {
      const Index part = size / radix;
      pass<radix, true, false>(z, part, block);
      for (int i = 0; i < radix; ++i) convolve(z + i * part * 2 * W, part, block * radix + i);
      pass<radix, false, true>(z, part, block);
    });
  }

  // Splits a block into R parts, or joins them. To do both is to multiply by the spectrum in between.
  template <int R, bool kSplits, bool kJoins>
  FFBJAX_INLINE void pass(T* __restrict z, Index part, Index block) const {
    const Number* const __restrict twiddles = twiddles_;
    for (Index at = 0; at < part; ++at, z += 2 * W) {
      Complex v[R];
      FFBJAX_UNROLL
      for (int i = 0; i < R; ++i) v[i] = {S::load(z + i * part * 2 * W), S::load(z + i * part * 2 * W + W)};
      if constexpr (kSplits) stages<R, true>(v, twiddles, block);
      if constexpr (kSplits && kJoins) {
        const Number* const spectrum = spectrum_ + block * R - size_;
        FFBJAX_UNROLL
        for (int i = 0; i < R; ++i) v[i] = times(v[i], spectrum[i].re, spectrum[i].im);
      }
      if constexpr (kJoins) stages<R, false>(v, twiddles, block);
      FFBJAX_UNROLL
      for (int i = 0; i < R; ++i) S::store(z + i * part * 2 * W, v[i].re), S::store(z + i * part * 2 * W + W, v[i].im);
    }
  }

  template <int R, bool kSplits>
  static FFBJAX_INLINE void stages(Complex* v, const Number* twiddles, Index block) {
    if constexpr (R > 1) {
      const T re = twiddles[block].re, im = twiddles[block].im;
      if constexpr (kSplits) {
        FFBJAX_UNROLL
        for (int i = 0; i < R / 2; ++i) v[i + R / 2] = times(v[i + R / 2], re, im), butterfly(v[i], v[i + R / 2]);
      }
      stages<R / 2, kSplits>(v, twiddles, 2 * block);
      stages<R / 2, kSplits>(v + R / 2, twiddles, 2 * block + 1);
      if constexpr (!kSplits) {
        FFBJAX_UNROLL
        for (int i = 0; i < R / 2; ++i) butterfly(v[i], v[i + R / 2]), v[i + R / 2] = times(v[i + R / 2], re, -im);
      }
    }
  }

  static FFBJAX_INLINE Complex times(Complex z, T re, T im) { return {z.re * re - z.im * im, z.im * re + z.re * im}; }

  static FFBJAX_INLINE void butterfly(Complex& a, Complex& b) {
    const Complex sum{a.re + b.re, a.im + b.im};
    b = {a.re - b.re, a.im - b.im}, a = sum;
  }

  Index order_, size_;
  const Number *twiddles_, *spectrum_;
  const Term* inputs_;  // one for each slot, and then the outputs'
};

}  // namespace
}  // namespace ffbjax
