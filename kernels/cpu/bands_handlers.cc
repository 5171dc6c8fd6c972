// XLA's entry to the layers of ffbjax.nn.
#include "bands_job.h"
#include "binding.h"

namespace ffbjax {
namespace {

// `nets` is any array whose leading axes are the broadcast ones.
Bands bands_of(const Buffer& inputs, const Buffer& down, const Buffer& up, const Buffer& nets, Index out_dim,
               double scale) {
  const int rank = int(inputs.dimensions().size()) - 2;
  const auto shape = up.dimensions();
  return {*real_type(inputs.element_type()),
          rank,
          nets.dimensions().begin(),
          inputs.dimensions()[rank],
          inputs.dimensions().back(),
          out_dim,
          shape.back(),
          shape[rank],
          shape[rank + 1],
          shape[rank + 2],
          down.dimensions()[rank + 1],
          scale,
          per_net(inputs),
          per_net(down),
          per_net(up)};
}

ffi::Error run_forward(ffi::ThreadPool threads, Buffer inputs, Buffer down, Buffer up, Result outputs, double scale) {
  const Bands bands = bands_of(inputs, down, up, *outputs, outputs->dimensions().back(), scale);
  return dispatch(BandsForward{bands, outputs->untyped_data()}, threads);
}

// An empty `d_inputs` is one that nobody wants.
ffi::Error run_backward(ffi::ThreadPool threads, Buffer inputs, Buffer down, Buffer up, Buffer d_outputs,
                        Result d_inputs, Result d_down, Result d_up, double scale) {
  const Bands bands = bands_of(inputs, down, up, *d_up, d_outputs.dimensions().back(), scale);
  void* const wanted = d_inputs->element_count() ? d_inputs->untyped_data() : nullptr;
  return dispatch(BandsBackward{bands, per_net(d_outputs), wanted, d_down->untyped_data(), d_up->untyped_data()},
                  threads);
}

auto on_bands() { return on_threads().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>(); }

}  // namespace

FFBJAX_EXPORT XLA_FFI_Handler ffbjax_cpu_bands, ffbjax_cpu_bands_backward;

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_bands, run_forward, on_bands().Ret<Buffer>().Attr<double>("scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_bands_backward, run_backward,
                              on_bands().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Attr<double>("scale"));

}  // namespace ffbjax
