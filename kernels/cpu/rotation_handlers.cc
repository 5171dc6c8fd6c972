// XLA's entries to rotations and their codes. ffbjax/ops/rotation.py and codes.py give the operands' shapes.
#include "binding.h"
#include "rotation_job.h"

namespace ffbjax {
namespace {

using Factor = ffi::Span<const std::uint8_t>;

// Sizes come from the buffers, since a device may hold only a share of the rows.
Rotation describe(const Buffer& x, const Buffer& signs, Index length, Index order = 1, Factor factor = {}) {
  const auto shape = signs.dimensions();
  const Index words = shape.back(), rounds = shape[shape.size() - 2], row = x.dimensions().back();
  const Index keys = signs.element_count() / (rounds * words), rows = x.element_count() / (keys * row);
  const std::uint8_t* const codes = factor.size() ? factor.begin() : nullptr;
  return {keys, rows, row / length, length, data<std::uint32_t>(signs), rounds, words, order, codes};
}

ffi::Error run_signs(ffi::ThreadPool threads, Buffer keys, Result signs) {
  const auto shape = signs->dimensions();
  const Index count = keys.element_count() / 2, rounds = shape[shape.size() - 2], words = shape.back();
  return dispatch(DrawSigns{data<std::uint32_t>(keys), data<std::uint32_t>(*signs), count, rounds, words}, threads);
}

ffi::Error run_rotate(ffi::ThreadPool threads, Buffer x, Buffer signs, Result y, Index length, Index order,
                      Factor factor, bool inverse) {
  if (x.element_count() == 0) return ffi::Error::Success();
  const Rotation rotation = describe(x, signs, length, order, factor);
  return dispatch(Rotate{rotation, inverse, *real_type(x.element_type()), data<void>(x), data<void>(*y)}, threads);
}

ffi::Error run_encode(ffi::ThreadPool threads, Buffer x, Buffer signs, Result packed, Result roots, Index length,
                      LevelTable levels, bool unbiased) {
  if (x.element_count() == 0) return ffi::Error::Success();
  return dispatch(Encode{describe(x, signs, length), codebook_of(levels), unbiased, *real_type(x.element_type()),
                         data<void>(x), data<std::uint8_t>(*packed), data<float>(*roots)},
                  threads);
}

ffi::Error run_decode(ffi::ThreadPool threads, Buffer packed, Buffer roots, Buffer signs, Result x, Index length,
                      LevelTable levels, float largest) {
  if (x->element_count() == 0) return ffi::Error::Success();
  return dispatch(Decode{describe(*x, signs, length), codebook_of(levels), data<std::uint8_t>(packed),
                         data<float>(roots), *real_type(x->element_type()), largest, data<void>(*x)},
                  threads);
}

}  // namespace

FFBJAX_EXPORT XLA_FFI_Handler ffbjax_cpu_signs, ffbjax_cpu_rotate, ffbjax_cpu_encode, ffbjax_cpu_decode;

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_signs, run_signs, on_threads().Arg<Buffer>().Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_rotate, run_rotate,
                              on_threads()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Attr<Index>("length")
                                  .Attr<Index>("order")
                                  .Attr<Factor>("factor")
                                  .Attr<bool>("inverse"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_encode, run_encode,
                              on_threads()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .Attr<Index>("length")
                                  .Attr<LevelTable>("levels")
                                  .Attr<bool>("unbiased"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_decode, run_decode,
                              on_threads()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Attr<Index>("length")
                                  .Attr<LevelTable>("levels")
                                  .Attr<float>("largest"));

}  // namespace ffbjax
