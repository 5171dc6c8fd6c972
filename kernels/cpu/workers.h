// Sharing work among a pool's threads, and memory for each of them.
#pragma once

#include <cstdlib>

#include "simd.h"

namespace ffbjax {
namespace {

// The pool of a thread that already has its share.
struct Alone final : Pool {
  int threads() const override { return 1; }
  void run(Index count, int, Work work, void* context) override { work(context, 0, 0, count); }
};

// How many threads a job deserves, given how many elements it passes over. Waking one costs about
// as much as this many elements do.
int workers_for(const Pool& pool, Index elements) {
  constexpr Index kWorthAThread = 1 << 16;
  return int(max(1, min(pool.threads(), elements / kWorthAThread)));
}

// Covers [0, count) with calls to work(worker, begin, end).
template <class Work>
void share(Pool& pool, int workers, Index count, Work work) {
  // Not inlined, or each piece of work would be compiled twice.
  const auto call = [](void* context, int worker, Index begin, Index end)
                        __attribute__((noinline)) { (*static_cast<Work*>(context))(worker, begin, end); };
  if (workers == 1 || count == 1) return call(&work, 0, 0, count);
  pool.run(count, int(min(workers, count)), call, &work);
}

// `parts` uninitialised arrays of `size` elements, each on cache lines of its own.
template <class T>
class Scratch {
 public:
  Scratch(Index parts, Index size)
      : pitch_(ceil_div(size * sizeof(T), kLine) * kLine),
        memory_(static_cast<char*>(std::malloc(parts * pitch_ + kLine))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(memory_); }

  explicit operator bool() const { return memory_; }
  T* operator[](Index part) const {
    const Index skip = -reinterpret_cast<std::uintptr_t>(memory_) % kLine;
    return reinterpret_cast<T*>(memory_ + skip + part * pitch_);
  }

 private:
  static constexpr Index kLine = 64;
  Index pitch_;
  char* memory_;
};

}  // namespace
}  // namespace ffbjax
