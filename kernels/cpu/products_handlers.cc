// XLA's entries to products with codes. ffbjax/ops/products.py gives the operands' shapes.
#include "binding.h"
#include "products_job.h"

namespace ffbjax {
namespace {

// `nets` is any array whose leading axes are the broadcast ones.
Coded coded_of(const Buffer& other, const Buffer& packed, const Buffer& roots, const Buffer& keys, const Buffer& nets,
               Index length, Index rounds, LevelTable levels) {
  const int rank = int(roots.dimensions().size()) - 2;
  return {rank,
          nets.dimensions().begin(),
          roots.dimensions()[rank],
          roots.dimensions().back(),
          length,
          rounds,
          other.dimensions()[rank],
          codebook_of(levels),
          keys.dimensions()[rank] == 1,
          per_net(packed),
          per_net(roots),
          per_net(keys),
          per_net(other)};
}

template <class Job>
ffi::Error run_product(ffi::ThreadPool threads, Buffer other, Buffer packed, Buffer roots, Buffer keys, Result result,
                       Index length, Index rounds, LevelTable levels) {
  const Coded coded = coded_of(other, packed, roots, keys, *result, length, rounds, levels);
  return dispatch(Job{coded, data<float>(*result)}, threads);
}

ffi::Error run_nearest(ffi::ThreadPool threads, Buffer other, Buffer packed, Buffer roots, Buffer keys, Result costs,
                       Index length, Index rounds, LevelTable levels, Result indices, bool euclidean) {
  const Coded coded = coded_of(other, packed, roots, keys, *costs, length, rounds, levels);
  const Index k = costs->dimensions().back();
  return dispatch(Nearest{coded, k, euclidean, data<float>(*costs), data<std::int32_t>(*indices)}, threads);
}

auto on_codes() {
  auto arrays = on_threads().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>();
  return std::move(arrays).Attr<Index>("length").Attr<Index>("rounds").Attr<LevelTable>("levels");
}

}  // namespace

FFBJAX_EXPORT XLA_FFI_Handler ffbjax_cpu_score, ffbjax_cpu_combine, ffbjax_cpu_nearest;

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_score, run_product<Score>, on_codes());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_combine, run_product<Combine>, on_codes());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ffbjax_cpu_nearest, run_nearest, on_codes().Ret<Buffer>().Attr<bool>("euclidean"));

}  // namespace ffbjax
