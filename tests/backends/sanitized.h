// Each sanitized_*.cc runs kernels on exactly sized, unaligned heap arrays and real threads, against plain loops.
// test_sanitizers.py builds them with ASan and UBSan, for any vector width.
#pragma once

#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "pool.h"

using ffbjax::Index;
using Wide = std::vector<double>;

struct Threads {
  std::vector<std::thread> started;
  int num_threads() const { return 3; }
  template <class F>
  void Schedule(F f) {
    started.emplace_back(f);
  }
  ~Threads() {
    for (auto& thread : started) thread.join();
  }
};

std::mt19937 random_bits(0);
int cases = 0, failures = 0;

// Small integers keep every sum exact, so that results can be compared for equality.
Wide integers(Index size, int most) {
  Wide values(size);
  for (double& value : values) value = int(random_bits() % (2 * most + 1)) - most;
  return values;
}

template <class T>
struct Unaligned {
  std::vector<T> memory;
  explicit Unaligned(const Wide& values) : memory(values.size() + 1) {
    std::copy(values.begin(), values.end(), data());
  }
  T* data() { return memory.data() + 1; }
  bool operator==(const Wide& values) { return std::equal(values.begin(), values.end(), data()); }
};

void expect(bool right, const char* what, Index a, Index b, Index c) {
  ++cases;
  if (!right) ++failures, std::printf("wrong: %s %ld %ld %ld\n", what, long(a), long(b), long(c));
}

template <class Job>
void run(const Job& job) {
  Threads threads;
  ffbjax::BorrowedPool pool(threads);
  ffbjax::run<ffbjax::Isa::portable>(job, pool);
}

// Whether the squared distance from `expected` is at most this share of its squared length.
template <class T>
bool near(const T* found, const Wide& expected, double share) {
  double error = 0, energy = 0;
  for (const double value : expected) error += std::pow(*found++ - value, 2), energy += value * value;
  return error <= share * energy;
}

void plain_wht(Wide& x, Index length, Index inner) {
  for (Index half = inner; half < length * inner; half *= 2) {
    for (Index run = 0; run < Index(x.size()); run += 2 * half) {
      for (Index i = run; i < run + half; ++i) x[i] += x[i + half], x[i + half] = x[i] - 2 * x[i + half];
    }
  }
}

int report() {
  std::printf("%d passed, %d failed\n", cases - failures, failures);
  return failures > 0;
}
