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

// Into how many shares each net's samples are cut, so that there is work for every thread.
Index count_shares(int workers, Index nets, Index batch) { return max(1, min(workers / max(nets, 1), batch)); }

// For each net, reduce(worker, net, begin, end, result) makes `size` elements of some of its samples, merge(result,
// other) joins two such results, and write(net, result) gets the whole one.
//
// Shares are merged in a fixed order, so the result does not depend on which thread ran what.
template <class T, class Reduce, class Merge, class Write>
bool reduce_over_samples(Pool& pool, int workers, Index nets, Index batch, Index size, Reduce reduce, Merge merge,
                         Write write) {
  if (nets == 0) return true;
  const Index shares = count_shares(workers, nets, batch);
  const Scratch<T> results(workers, size);
  if (!results) return false;
  share(pool, workers, nets * shares, [&](int worker, Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index net = task / shares, part = task % shares;
      T* const result = results[shares == 1 ? worker : task];
      reduce(worker, net, batch * part / shares, batch * (part + 1) / shares, result);
      if (shares == 1) write(net, result);
    }
  });
  for (Index net = 0; shares > 1 && net < nets; ++net) {
    for (Index part = 1; part < shares; ++part) merge(results[net * shares], results[net * shares + part]);
    write(net, results[net * shares]);
  }
  return true;
}

// The same for sums, to which add(worker, net, begin, end, sum) adds.
template <class T, class Add, class Write>
bool sum_over_samples(Pool& pool, int workers, Index nets, Index batch, Index size, Add add, Write write) {
  const auto reduce = [&](int worker, Index net, Index begin, Index end, T* sum) {
    std::memset(sum, 0, size * sizeof(T));
    add(worker, net, begin, end, sum);
  };
  const auto merge = [&](T* sum, const T* other) {
    for (Index i = 0; i < size; ++i) sum[i] += other[i];
  };
  return reduce_over_samples<T>(pool, workers, nets, batch, size, reduce, merge, write);
}

}  // namespace
}  // namespace ffbjax
