// What the jobs for many nets share. Such a job has `rank` axes of nets, whose sizes are `nets`.
#pragma once

#include "workers.h"

namespace ffbjax {
namespace {

template <class Job>
Index count_nets(const Job& job) {
  Index count = 1;
  for (int axis = 0; axis < job.rank; ++axis) count *= job.nets[axis];
  return count;
}

// One net's `size` elements of an array.
template <class T, class Job>
const T* part_of(const Job& job, const PerNet& array, Index net, Index size) {
  const T* data = static_cast<const T*>(array.data);
  for (int axis = job.rank - 1; data && axis >= 0; --axis) {
    if (array.shape[axis] > 1) data += net % job.nets[axis] * size;
    net /= job.nets[axis], size *= array.shape[axis];
  }
  return data;
}

// For each net, add(worker, net, begin, end, sum) adds samples to `size` zeros, and write(net, sum) gets the total.
//
// With fewer nets than workers, each net's samples are cut into shares, whose sums are added in a fixed order: the
// result does not depend on which thread ran what.
template <class T, class Add, class Write>
bool sum_over_samples(Pool& pool, int workers, Index nets, Index batch, Index size, Add add, Write write) {
  if (nets == 0) return true;
  const Index shares = max(1, min(workers / nets, batch));
  const Scratch<T> sums(workers, size);
  if (!sums) return false;
  share(pool, workers, nets * shares, [&](int worker, Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index net = task / shares, part = task % shares;
      T* const sum = sums[shares == 1 ? worker : task];
      std::memset(sum, 0, size * sizeof(T));
      add(worker, net, batch * part / shares, batch * (part + 1) / shares, sum);
      if (shares == 1) write(net, sum);
    }
  });
  for (Index net = 0; shares > 1 && net < nets; ++net) {
    T* const total = sums[net * shares];
    for (Index part = 1; part < shares; ++part) {
      const T* const sum = sums[net * shares + part];
      for (Index i = 0; i < size; ++i) total[i] += sum[i];
    }
    write(net, total);
  }
  return true;
}

}  // namespace
}  // namespace ffbjax
