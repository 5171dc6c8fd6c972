// float16 and bfloat16 to and from float32, rounding to the nearest even.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd.h"

namespace ffbjax {
namespace {

// Conversions go a fixed number of lanes at a time: as many as a vector holds, or F16C's eight.
template <int W>
struct Halves {
  static constexpr int lanes = W;
  using Short = typename Vector<std::uint16_t, W>::type;
  using Word = typename Vector<std::uint32_t, W>::type;
  using Signed = typename Vector<std::int32_t, W>::type;
  using Float = typename Vector<float, W>::type;
};

struct Bfloat16 : Halves<Widest<float>::lanes> {
  static FFBJAX_INLINE Float widen(Short h) { return (Float)(__builtin_convertvector(h, Word) << 16); }
  static FFBJAX_INLINE Short narrow(Float f) {
    const Word bits = (Word)f;
    const Word rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((f == f ? rounded : bits | 0x400000) >> 16, Short);
  }
};

#ifdef __F16C__
struct Float16 : Halves<8> {
  static FFBJAX_INLINE Float widen(Short h) { return _mm256_cvtph_ps((__m128i)h); }
  static FFBJAX_INLINE Short narrow(Float f) { return (Short)_mm256_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT); }
};
#elif defined(__aarch64__)
struct Float16 : Halves<4> {
  static FFBJAX_INLINE Float widen(Short h) { return (Float)vcvt_f32_f16((float16x4_t)h); }
  static FFBJAX_INLINE Short narrow(Float f) { return (Short)vcvt_f16_f32((float32x4_t)f); }
};
#else
// No step makes a subnormal float32, which XLA's threads would flush to zero.
struct Float16 : Halves<Widest<float>::lanes> {
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static FFBJAX_INLINE Float widen(Short h) {
    const Word bits = __builtin_convertvector(h, Word), size = bits & 0x7fff;
    const Word subnormal = (Word)(__builtin_convertvector((Signed)size, Float) * 0x1p-24f);
    const Word normal = (size << 13) + kRebias;
    const Word wide = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
    return (Float)(wide | (bits & 0x8000) << 16);
  }
  static FFBJAX_INLINE Short narrow(Float f) {
    const Word bits = (Word)f, size = bits & 0x7fffffff;
    const Word subnormal = (Word)((Float)size + 0.5f) - 0x3f000000;  // the sum's last bit is worth 2^-24
    const Word normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const Word special = f == f ? Word{} + 0x7c00 : Word{} + 0x7e00;
    const Word half = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : special;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Short);
  }
};
#endif

// dst = convert(src), for a function of vectors with `lanes` lanes.
template <int lanes, class In, class Out, class Convert>
FFBJAX_INLINE void map(const In* src, Out* dst, Index size, Convert convert) {
  const auto step = [&](Index at, Index count) {
    typename Vector<In, lanes>::type in{};
    std::memcpy(&in, src + at, count * sizeof(In));
    const auto out = convert(in);
    std::memcpy(dst + at, &out, count * sizeof(Out));
  };
  Index at = 0;
  for (; at + lanes <= size; at += lanes) step(at, lanes);
  if (at < size) step(at, size - at);
}

void widen(Type type, const std::uint16_t* src, float* dst, Index size) {
  if (type == Type::kFloat16) map<Float16::lanes>(src, dst, size, [](auto h) { return Float16::widen(h); });
  else map<Bfloat16::lanes>(src, dst, size, [](auto h) { return Bfloat16::widen(h); });
}

void narrow(Type type, const float* src, std::uint16_t* dst, Index size) {
  if (type == Type::kFloat16) map<Float16::lanes>(src, dst, size, [](auto f) { return Float16::narrow(f); });
  else map<Bfloat16::lanes>(src, dst, size, [](auto f) { return Bfloat16::narrow(f); });
}

}  // namespace
}  // namespace ffbjax
