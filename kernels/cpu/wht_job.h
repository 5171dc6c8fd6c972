// The transform, as the core is asked for it.
#pragma once

#include "kernels.h"

namespace ffbjax {

constexpr std::uint8_t kCyclicMark = 0xff;

// dst = scale * kron(F, H) @ src along the middle axis of [slabs, order * length, inner].
// src and dst are the same array or do not overlap.
struct Wht {
  Type type;
  const void* src;
  void* dst;
  Index slabs;
  Index length;  // of H: a power of two
  Index inner;
  Index order;  // of F; 1 when there is none
  // F's rows, four entries a byte: bit 3 is set where the first is negative, and bit j - 1 where
  // entry j differs from the first. Null when there is no factor.
  //
  // Or else F as a convolution, in the structs of cyclic.h, with numbers of the type of the sums:
  // - four bytes of kCyclicMark, and the FFT's size, a power of two from 64 up;
  // - that many twiddles, by block, and that many values of the kernel's spectrum;
  // - a term for each of the FFT's slots, which are its real and imaginary parts in turn;
  // - each row's terms, in fours. A term's index counts through the slots, and then through the inputs.
  const std::uint8_t* factor;
  double scale;
};

}  // namespace ffbjax
