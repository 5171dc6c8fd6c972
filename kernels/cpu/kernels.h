// What the numeric core offers and needs. Nothing here or below knows of XLA.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ffbjax {

using Index = std::int64_t;

enum class Type { kFloat16, kBfloat16, kFloat32, kFloat64 };

// An array whose leading axes index nets. Those of size 1 are broadcast.
struct PerNet {
  const void* data;
  const Index* shape;
};

// Somebody else's threads.
class Pool {
 public:
  using Work = void (*)(void* context, int worker, Index begin, Index end);
  virtual int threads() const = 0;
  // Covers [0, count) with calls to `work`, and returns when all have ended. Calls that overlap in
  // time have different `worker` numbers, all below `workers`.
  virtual void run(Index count, int workers, Work work, void* context) = 0;

 protected:
  ~Pool() = default;
};

enum class Isa { portable, avx2, avx512 };

// Does a job, which a *_job.h describes, on one instruction set. Returns false if it ran out of memory.
template <Isa isa, class Job>
bool run(const Job& job, Pool& pool);

}  // namespace ffbjax
