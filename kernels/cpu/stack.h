// The fused stack: many nets and samples, shared among threads.
#pragma once

#include "columns.h"
#include "layers.h"
#include "narrow.h"
#include "population.h"
#include "stack_job.h"
#include "workers.h"

namespace ffbjax {
namespace {

template <class S>
class StackJob {
  using T = typename S::Scalar;

 public:
  StackJob(const Stack& stack, Pool& pool)
      : stack_(stack),
        pool_(pool),
        layers_(stack),
        weights_(stack.depth * stack.width * stack.group * 2),
        rows_(max(1, kBlockBytes / 2 / sizeof(T) / stack.width)),
        nets_(count_nets(stack)),
        workers_(workers_for(pool, nets_ * stack.batch * stack.width * stack.depth * stack.group)) {}

  bool forward(T* outputs, const NetEnds& net_ends) {
    const Index batch = stack_.batch, width = stack_.width;
    if (nets_ * batch == 0) return true;
    Index inputs = 1;
    for (int axis = 0; axis < stack_.rank; ++axis) inputs *= stack_.inputs.shape[axis];
    if constexpr (S::lanes > 1) {
      if (!net_ends.gains && Columns<S>::suits(stack_, nets_ / inputs)) return by_columns(inputs, outputs);
    }

    const Ends<S> ends(stack_, net_ends);
    const Index in_dim = ends.in_dim();
    const Population<T> population(stack_, stack_.inputs, batch, in_dim, net_ends.out_bias);
    const Index rows = max(rows_, 256 * S::lanes / width);
    // Packing a net's slopes pays from a few samples on, and for a small net only from many.
    const bool few = batch <= 2 || batch * stack_.depth * width <= (sizeof(typename S::V) == 64 ? 384 : 96) * S::lanes;
    const bool packs = !few || stack_.group > 1 || S::lanes == 1;
    if constexpr (S::lanes > 1) {
      if (!packs && width <= Narrow<S>::kWidest) {
        const Narrow<S> narrow(stack_, ends);
        return each_tile(population, false, rows, outputs,
                         [&](const Tile<T>& tile, T* scratch) { narrow.forward(tile, scratch); });
      }
    }
    return each_tile(population, packs, rows, outputs, [&](Tile<T> tile, T* scratch) {
      if (2 * in_dim > width) tile.next_inputs = tile.samples->inputs + tile.rows * in_dim;
      if (2 * stack_.outputs > width) tile.wide_outputs = tile.outputs;
      layers_.forward(tile, ends, scratch);
    });
  }

  bool backward(const Cotangents& cotangents) {
    const Index packed_size = layers_.packed_size();
    const Scratch<T> packed(workers_, packed_size);
    const Scratch<T> scratch(workers_, (stack_.depth + 1) * padded<T>(rows_ * stack_.width));
    const auto add = [&](int worker, Index net, Index begin, Index end, T* sum) {
      layers_.pack(part_of<T>(stack_, stack_.slopes, net, weights_), packed[worker]);
      pull(cotangents, net, begin, end, packed[worker], sum, scratch[worker]);
    };
    const auto write = [&](Index net, const T* sum) {
      layers_.unpack_gradient(sum, static_cast<T*>(cotangents.slopes) + net * weights_);
      std::memcpy(static_cast<T*>(cotangents.bias) + net * stack_.width, sum + packed_size, stack_.width * sizeof(T));
    };
    return packed && scratch &&
           sum_over_samples<T>(pool_, workers_, nets_, stack_.batch, packed_size + stack_.width, add, write);
  }

 private:
  // For a population that shares `inputs` arrays of samples.
  bool by_columns(Index inputs, T* outputs) {
    const Columns<S> columns(stack_);
    const Index batch = stack_.batch, width = stack_.width, tiles = ceil_div(batch, S::lanes);
    const Scratch<T> transposed(1, inputs * tiles * S::lanes * width);
    if (!transposed) return false;
    share(pool_, workers_for(pool_, inputs * batch * width), inputs * tiles, [&](int, Index begin, Index end) {
      for (Index tile = begin; tile < end; ++tile) {
        const Index row = tile % tiles * S::lanes;
        const T* const samples = static_cast<const T*>(stack_.inputs.data) + (tile / tiles * batch + row) * width;
        columns.transpose_in(samples, batch - row, transposed[0] + tile * S::lanes * width);
      }
    });
    const Population<T> population(stack_, {transposed[0], stack_.inputs.shape}, tiles * S::lanes, width);
    return each_tile(population, true, S::lanes, outputs,
                     [&](const Tile<T>& tile, T* scratch) { columns.forward(tile, scratch); });
  }

  // Calls forward(tile, scratch) on tiles of `rows` samples. Unless it `packs` slopes, a tile spans nets.
  template <class Forward>
  bool each_tile(const Population<T>& population, bool packs, Index rows, T* outputs, Forward forward) {
    const Index span = packs ? stack_.batch : nets_ * stack_.batch, tiles = ceil_div(span, rows);
    const Scratch<T> packed(packs ? workers_ : 0, layers_.packed_size());
    const Scratch<T> scratch(workers_, 2 * padded<T>(rows * stack_.width));
    const Scratch<Sample<T>> samples(workers_, packs ? 1 : rows);
    const Scratch<const T*> last_packed(workers_, 1);
    if (!packed || !scratch || !samples || !last_packed) return false;
    for (int worker = 0; worker < workers_; ++worker) *last_packed[worker] = nullptr;

    share(pool_, workers_, (packs ? nets_ : 1) * tiles, [&](int worker, Index begin, Index end) {
      Index within = begin % tiles * rows, at = begin / tiles * span + within;
      auto walk = population.from(at);
      const T* last_bias = nullptr;
      bool biased = true;
      for (Index task = begin; task < end; ++task) {
        const Index count = min(rows, span - within);
        Sample<T>* const own = samples[worker];
        if (packs) {
          *own = walk.take(count);
          if (own->slopes != *last_packed[worker]) layers_.pack(*last_packed[worker] = own->slopes, packed[worker]);
          if (own->bias != last_bias) biased = !is_zero(last_bias = own->bias);
        } else {
          for (Index row = 0; row < count; ++row) own[row] = walk.take(1);
        }
        const Tile<T> tile{count, own, packs ? packed[worker] : nullptr, biased, outputs + at * stack_.outputs};
        forward(tile, scratch[worker]);
        at += count, within = within + count == span ? 0 : within + count;
      }
    });
    return true;
  }

  bool is_zero(const T* bias) const {
    for (Index j = 0; j < stack_.width; ++j) {
      if (bias[j] != 0) return false;
    }
    return true;
  }

  // Adds samples `begin` to `end` of a net to `sum`: the packed slopes' gradient, then the bias's.
  void pull(const Cotangents& cotangents, Index net, Index begin, Index end, const T* packed, T* sum,
            T* scratch) const {
    const Index batch = stack_.batch, width = stack_.width, outputs = stack_.outputs;
    const T* const inputs = part_of<T>(stack_, stack_.inputs, net, batch * width);
    const T* const bias = part_of<T>(stack_, stack_.bias, net, width);
    const T* const d_outputs = part_of<T>(stack_, cotangents.outputs, net, batch * outputs);
    for (Index row = begin; row < end; row += rows_) {
      const Index size = min(rows_, end - row) * width;
      const T* const d_inputs = layers_.backward(inputs + row * width, bias, packed, d_outputs + row * outputs,
                                                 sum + layers_.packed_size(), sum, size, scratch);
      if (!cotangents.inputs) continue;
      std::memcpy(static_cast<T*>(cotangents.inputs) + (net * batch + row) * width, d_inputs, size * sizeof(T));
    }
  }

  const Stack& stack_;
  Pool& pool_;
  Layers<S> layers_;
  Index weights_;  // slopes in a net
  Index rows_;     // samples in a tile
  Index nets_;
  int workers_;
};

// Calls run(job, T()) with the job for the stack's dtype: in vectors, unless the net is narrower than one.
template <class Run>
bool with_job(const Stack& stack, Pool& pool, Run run) {
  const auto typed = [&](auto zero) {
    using T = decltype(zero);
    if (stack.width < Widest<T>::lanes) return run(StackJob<Simd<T, 1>>(stack, pool), zero);
    return run(StackJob<Widest<T>>(stack, pool), zero);
  };
  return stack.type == Type::kFloat32 ? typed(0.f) : typed(0.);
}

bool stack_forward(const StackForward& task, Pool& pool) {
  return with_job(task.stack, pool, [&](auto job, auto zero) {
    return job.forward(static_cast<decltype(zero)*>(task.outputs), task.ends);
  });
}

bool stack_backward(const StackBackward& task, Pool& pool) {
  return with_job(task.stack, pool, [&](auto job, auto) { return job.backward(task.cotangents); });
}

}  // namespace
}  // namespace ffbjax
