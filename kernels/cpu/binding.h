// What XLA's entry points to the core share. Only the *_handlers.cc know of XLA.
#pragma once

#include <atomic>
#include <optional>

#include "kernels.h"
#include "pool.h"
#include "rotation_job.h"
#include "xla/ffi/api/ffi.h"

#define FFBJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace ffbjax {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

extern std::atomic<Isa> chosen_isa;

// Complex numbers count as pairs of reals.
inline std::optional<Type> real_type(ffi::DataType type) {
  switch (type) {
    case ffi::F16: return Type::kFloat16;
    case ffi::BF16: return Type::kBfloat16;
    case ffi::F32:
    case ffi::C64: return Type::kFloat32;
    case ffi::F64:
    case ffi::C128: return Type::kFloat64;
    default: return std::nullopt;
  }
}

template <class T>
T* data(const Buffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

using LevelTable = ffi::Span<const float>;

inline Codebook codebook_of(LevelTable levels) { return {__builtin_ctzll(levels.size()) + 1, levels.begin()}; }

inline PerNet per_net(const Buffer& buffer) { return {buffer.untyped_data(), buffer.dimensions().begin()}; }

// Runs a job on the chosen instruction set and XLA's threads.
template <class Job>
ffi::Error dispatch(const Job& job, ffi::ThreadPool& threads) {
  BorrowedPool pool(threads);
  auto function = run<Isa::portable, Job>;
#ifdef __x86_64__
  if (chosen_isa == Isa::avx2) function = run<Isa::avx2, Job>;
  if (chosen_isa == Isa::avx512) function = run<Isa::avx512, Job>;
#endif
  if (function(job, pool)) return ffi::Error::Success();
  return {ffi::ErrorCode::kResourceExhausted, "ffbjax: no memory for the cpu kernel's scratch space"};
}

inline auto on_threads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace ffbjax
