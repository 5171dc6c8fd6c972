// The layers of ffbjax.nn, as the core is asked for them. ffbjax/ops/bands.py defines them.
#pragma once

#include "kernels.h"

namespace ffbjax {

// Per net: `depth` stages, each a transform or a gate between two banded matrices.
struct Bands {
  Type type;  // float32 or float64
  int rank;   // how many leading axes index nets
  const Index* nets;
  Index batch, in_dim, out_dim;
  Index width;     // at least 16, and at least the two sizes and the taps
  Index depth;     // 1 without a gate
  Index branches;  // 2 for a gate, which needs in_dim == out_dim, or else 1
  Index up_taps, down_taps;
  double scale;
  PerNet inputs;  // [nets..., batch, in_dim]
  PerNet down;    // [nets..., depth, down_taps, width]
  PerNet up;      // [nets..., depth, branches, up_taps, width]
};

struct BandsForward {
  Bands bands;
  void* outputs;
};

// Cotangents, one per net: broadcast axes are left for the caller to sum.
struct BandsBackward {
  Bands bands;
  PerNet d_outputs;  // [nets..., batch, out_dim]
  void* d_inputs;    // null when not wanted
  void* d_down;
  void* d_up;
};

}  // namespace ffbjax
