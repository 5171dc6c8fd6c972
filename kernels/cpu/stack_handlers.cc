// XLA's entry to a net's layers.
#include "binding.h"
#include "stack_job.h"

namespace ffbjax {
namespace {

// `nets` is any array whose leading axes are the broadcast ones.
Stack describe(const Buffer& inputs, const Buffer& bias, const Buffer& slopes, const Buffer& nets, Index outputs,
               double scale) {
  const int rank = int(inputs.dimensions().size()) - 2;
  const auto shape = slopes.dimensions();
  const Type type = inputs.element_type() == ffi::F64 ? Type::kFloat64 : Type::kFloat32;
  return {type,
          rank,
          nets.dimensions().begin(),
          inputs.dimensions()[rank],
          shape[rank + 1],
          shape[rank],
          shape[rank + 2],
          outputs,
          scale,
          per_net(inputs),
          per_net(bias),
          per_net(slopes)};
}

ffi::Error run_stack(ffi::ThreadPool threads, Buffer inputs, Buffer bias, Buffer slopes, Result outputs, double scale) {
  const Stack stack = describe(inputs, bias, slopes, *outputs, outputs->dimensions().back(), scale);
  return dispatch(StackForward{stack, outputs->untyped_data()}, threads);
}

ffi::Error run_net(ffi::ThreadPool threads, Buffer inputs, Buffer bias, Buffer slopes, Buffer out_bias, Buffer gains,
                   Result outputs, double scale) {
  const Stack stack = describe(inputs, bias, slopes, *outputs, outputs->dimensions().back(), scale);
  const NetEnds ends{inputs.dimensions().back(), gains.untyped_data(), per_net(out_bias)};
  return dispatch(StackForward{stack, outputs->untyped_data(), ends}, threads);
}

// An empty `d_inputs` is one that nobody wants.
ffi::Error run_stack_backward(ffi::ThreadPool threads, Buffer inputs, Buffer bias, Buffer slopes, Buffer d_outputs,
                              Result d_inputs, Result d_bias, Result d_slopes, double scale) {
  const Stack stack = describe(inputs, bias, slopes, *d_bias, d_outputs.dimensions().back(), scale);
  const Cotangents cotangents{per_net(d_outputs), d_inputs->element_count() ? d_inputs->untyped_data() : nullptr,
                              d_bias->untyped_data(), d_slopes->untyped_data()};
  return dispatch(StackBackward{stack, cotangents}, threads);
}

auto on_stack() { return on_threads().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>(); }

}  // namespace

FFBJAX_EXPORT XLA_FFI_Handler ffbjax_cpu_stack, ffbjax_cpu_net, ffbjax_cpu_stack_backward;

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_stack, run_stack, on_stack().Ret<Buffer>().Attr<double>("scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_net, run_net,
                              on_stack().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attr<double>("scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_stack_backward, run_stack_backward,
                              on_stack().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Attr<double>("scale"));

}  // namespace ffbjax
