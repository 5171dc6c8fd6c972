// Products with coded rows that are never decoded. ffbjax/ops/products.py defines them.
#pragma once

#include "rotation_job.h"

namespace ffbjax {

// For each of many matrices of codes, and `count` vectors of float32 on the other side.
struct Coded {
  int rank;  // how many leading axes index the matrices
  const Index* nets;
  Index rows, runs, length, rounds, count;
  Codebook codebook;
  bool one_key;   // for all of a matrix's rows
  PerNet packed;  // [nets..., rows, bytes]
  PerNet roots;   // [nets..., rows, runs]
  PerNet keys;    // [nets..., rows or 1, 2]
  PerNet other;   // [nets..., count, runs * length], or for Combine [nets..., count, rows]
};

// Each row's product with each vector.
struct Score {
  Coded coded;
  float* scores;  // [nets..., rows, count]
};

// Weighted sums of the rows.
struct Combine {
  Coded coded;
  float* sums;  // [nets..., count, runs * length]
};

// The k rows of least cost for each vector, in rising order. NaN comes last, and ties go to the lower index.
struct Nearest {
  Coded coded;
  Index k;         // from 1 to rows
  bool euclidean;  // the cost is the squared distance, or else minus the product
  float* costs;    // [nets..., count, k]
  std::int32_t* indices;
};

}  // namespace ffbjax
