// A net's layers, as the core is asked for them.
#pragma once

#include "kernels.h"

namespace ffbjax {

// Per net: h = inputs + bias, then `depth` times h = scale * H @ activation(h); keeps `outputs` units.
struct Stack {
  Type type;  // float32 or float64
  int rank;   // how many leading axes index nets
  const Index* nets;
  Index batch, width, depth, group, outputs;
  double scale;
  PerNet inputs;  // [nets..., batch, width]
  PerNet bias;    // [nets..., width]
  PerNet slopes;  // [nets..., depth, width, group, 2]
};

// Cotangents, one per net: broadcast axes are left for the caller to sum.
struct Cotangents {
  PerNet outputs;  // [nets..., batch, outputs]
  void* inputs;    // null when not wanted
  void* bias;
  void* slopes;
};

// What a whole net adds to its stack. Its inputs have `in_dim` units, which are repeated up to the width,
// multiplied by `gains` and transformed. Its outputs gain `out_bias`.
struct NetEnds {
  Index in_dim;
  const void* gains;  // [width]; null for a stack alone
  PerNet out_bias;    // [nets..., outputs]
};

struct StackForward {
  Stack stack;
  void* outputs;
  NetEnds ends = {};
};

struct StackBackward {
  Stack stack;
  Cotangents cotangents;
};

}  // namespace ffbjax
