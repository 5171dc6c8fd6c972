// Walking through a population's samples, and the tiles of them that a thread runs.
#pragma once

#include "nets.h"
#include "stack_job.h"

namespace ffbjax {
namespace {

// A sample's inputs, and its net's parameters.
template <class T>
struct Sample {
  const T *inputs, *bias, *slopes, *out_bias;
};

// Samples that go through the layers together.
template <class T>
struct Tile {
  Index rows;
  Sample<T>* samples;  // one a row; with packed slopes only the first, for all rows are of its net
  const T* packed;     // or null
  bool biased;
  T* outputs;
  // Memory that is wanted soon and about as large as the tile, or null.
  const T *wide_outputs = nullptr, *next_inputs = nullptr;

  // Which of those a layer should fetch meanwhile.
  const T* ahead(Index layer) const { return layer == 0 ? wide_outputs : layer == 1 ? next_inputs : nullptr; }
};

// Every sample of every net, in the order of the outputs.
template <class T>
class Population {
 public:
  // A net's inputs have room for `capacity` samples of `in_dim` units.
  Population(const Stack& stack, PerNet inputs, Index capacity, Index in_dim, PerNet out_bias = {})
      : stack_(stack),
        arrays_{inputs, stack.bias, stack.slopes, out_bias},
        sizes_{capacity * in_dim, stack.width, stack.depth * stack.width * stack.group * 2, stack.outputs},
        in_dim_(in_dim) {
    for (int axis = 0; axis < stack.rank; ++axis) {
      if (stack.nets[axis] == 1) continue;
      run_ = stack.nets[axis];
      for (int i = 0; i < 4; ++i) steps_[i] = arrays_[i].data && arrays_[i].shape[axis] > 1 ? sizes_[i] : 0;
    }
  }

  // Steps from net to net without the divisions of `part_of`, which cost more than a small net does.
  class Walk {
   public:
    Walk(const Population& all, Index first)
        : all_(all), batch_(all.stack_.batch), net_(first / batch_), row_(first % batch_) {
      locate();
    }

    // The next sample. Then moves on by `count`, which must not go into another net.
    FFBJAX_INLINE Sample<T> take(Index count) {
      if (row_ == batch_) next_net();
      Sample<T> sample = own_;
      sample.inputs += row_ * all_.in_dim_;
      row_ += count;
      return sample;
    }

   private:
    FFBJAX_INLINE void locate() { own_ = all_.first_of(net_), run_end_ = (net_ / all_.run_ + 1) * all_.run_; }
    FFBJAX_INLINE void next_net() {
      row_ = 0;
      if (++net_ == run_end_) return locate();
      const Index* const steps = all_.steps_;
      own_ = {own_.inputs + steps[0], own_.bias + steps[1], own_.slopes + steps[2], own_.out_bias + steps[3]};
    }

    const Population& all_;
    Index batch_, net_, row_, run_end_;
    Sample<T> own_;
  };

  Walk from(Index first) const { return {*this, first}; }

 private:
  __attribute__((noinline)) Sample<T> first_of(Index net) const {
    const T* parts[4];
    for (int i = 0; i < 4; ++i) parts[i] = part_of<T>(stack_, arrays_[i], net, sizes_[i]);
    return {parts[0], parts[1], parts[2], parts[3]};
  }

  const Stack& stack_;
  PerNet arrays_[4];
  Index sizes_[4], in_dim_;
  Index run_ = 1, steps_[4] = {};  // along the last axis of nets that is longer than 1
};

}  // namespace
}  // namespace ffbjax
