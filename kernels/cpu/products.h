// Products of coded rows with vectors, from either side, in float32.
#pragma once

#include "coded_rows.h"

namespace ffbjax {
namespace {

// Lane i takes the sum of v[i]'s lanes.
template <int D = 1>
FFBJAX_INLINE Floats::V sum_each(Floats::V* v) {
  if constexpr (D == kLanes) {
    return v[0];
  } else {
    FFBJAX_UNROLL
    for (int i = 0; i < kLanes; i += 2 * D) Floats::exchange<D>(v[i], v[i + D], Floats::Lanes{}), v[i] += v[i + D];
    return sum_each<2 * D>(v);
  }
}

// A stretch's products with M vectors from `vector` on, into `scores`, which is [row][columns].
// Each step makes whole vectors of results, as [row][M].
template <int M, int B>
__attribute__((noinline)) void score_stretch(const Part<B>& part, const Stretch& stretch, Index vector, float* scores,
                                             Index columns) {
  using S = Floats;
  constexpr int kEach = kLanes / M, kRows = max(4, kEach), kResults = kRows / kEach;  // kEach rows fill a vector
  const Index runs = part.job.runs, vectors = ceil_div(part.job.length, kLanes), pitch = part.pitch;
  const Index wanted = min(M, part.count - vector);
  for (Index row = 0; row < stretch.count; row += kRows) {
    const Index rows = min(kRows, stretch.count - row);
    S::V totals[kResults] = {};
    for (Index run = 0; run < runs; ++run) {
      const float* const other = part.rotated(vector) + run * part.run_pitch;
      S::V sums[kRows * M] = {};
      FFBJAX_UNROLL
      for (int four = 0; four < kRows; four += 4) {
        const std::uint8_t* codes[4];
        for (int i = 0; i < 4; ++i) codes[i] = stretch.rows[row + four + i] + run * part.run_bytes;
        for (Index at = 0; at < vectors; ++at) {
          part.fetch_next(codes[0] + at * (4 * kLanes * B / 8));
          FFBJAX_UNROLL
          for (int i = 0; i < 4; ++i) {
            const S::V levels = part.levels(codes[i], at);
            for (int m = 0; m < M; ++m) sums[(four + i) * M + m] += levels * S::load(other + m * pitch + at * kLanes);
          }
        }
      }
      S::V roots{};
      if (runs == 1) roots = Partial<S>(rows).load(stretch.roots + row);
      for (Index i = 0; runs > 1 && i < rows; ++i) roots[i] = stretch.roots[(row + i) * runs + run];
      FFBJAX_UNROLL
      for (int i = 0; i < kResults; ++i) {
        const S::V own = M == 1 ? roots : permute<S>(roots, lane_numbers<S>(S::Lanes{}) / M + i * kEach);
        totals[i] += sum_each(sums + i * kLanes) * own * own;
      }
    }
    float* const to = scores + row * columns + vector;
    float results[kRows * M];
    for (int i = 0; i < kResults; ++i) S::store(results + i * kLanes, totals[i]);
    if (columns == M && rows == kRows) {
      std::memcpy(to, results, sizeof results);
      continue;
    }
    for (Index i = 0; i < rows; ++i) {
      if (wanted == M) std::memcpy(to + i * columns, results + i * M, M * sizeof(float));
      else Partial<S>(wanted).store(to + i * columns, Partial<S>(wanted).load(results + i * M));
    }
  }
}

// Adds a stretch's rows to M rotated sums from `vector` on. The weights are [vector][row].
template <int M, int B>
__attribute__((noinline)) void combine_stretch(const Part<B>& part, const Stretch& stretch, Index vector,
                                               const float* weights) {
  using S = Floats;
  constexpr int kBlock = Part<B>::kBlock;
  const Index runs = part.job.runs, count = stretch.count;
  for (Index run = 0; run < runs; ++run) {
    float scaled[M][Stretch::kMost];
    for (int m = 0; m < M; ++m) {
      const float* const own = weights + min(vector + m, part.count - 1) * part.job.rows + stretch.first;
      for (Index i = 0; i < count; ++i)
        scaled[m][i] = own[i] * stretch.roots[i * runs + run] * stretch.roots[i * runs + run];
    }
    for (Index at = 0; at < part.run_pitch; at += kBlock * kLanes) {
      S::V sums[M][kBlock] = {};
      const Index offset = run * part.run_bytes + at * B / 8;
      for (Index row = 0; row < count; ++row) {
        const std::uint8_t* const codes = stretch.rows[row] + offset;
        part.fetch_next(codes);
        FFBJAX_UNROLL
        for (int i = 0; i < kBlock; ++i) {
          const S::V levels = part.levels(codes, i);
          for (int m = 0; m < M; ++m) sums[m][i] += levels * scaled[m][row];
        }
      }
      FFBJAX_UNROLL
      for (int i = 0; i < M * kBlock; ++i) {
        float* const to = part.rotated(vector + i / kBlock) + run * part.run_pitch + at + i % kBlock * kLanes;
        S::store(to, S::load(to) + sums[i / kBlock][i % kBlock]);
      }
    }
  }
}

// Calls f(M, vector) for groups of vectors. AVX2 has registers for two. The narrowest vectors may spill,
// but take longer still to look their levels up.
template <class F>
FFBJAX_INLINE void in_groups(Index count, F f) {
  constexpr int kMost = kLanes == 8 ? 2 : 4;
  Index vector = 0;
  for (; vector + 1 < count; vector += kMost) f(std::integral_constant<int, kMost>{}, vector);
  if (vector < count) f(std::integral_constant<int, 1>{}, vector);
}

bool score(const Score& task, Pool& pool) {
  const Coded& job = task.coded;
  const Parts parts(job, pool);
  const Index shares = count_shares(parts.workers, parts.count, job.rows);
  std::atomic<bool> done{true};
  share(pool, parts.workers, parts.count * shares, [&](int, Index begin, Index end) {
    with_bits(job.codebook.bits, [&](auto bits) {
      for (Index index = begin; index < end; ++index) {
        Part<bits> part(job, parts, index / shares);
        float* const scores = task.scores + part.net * job.rows * job.count + part.first;
        const auto work = [&](const Stretch& stretch) {
          in_groups(part.count, [&](auto m, Index vector) {
            score_stretch<m>(part, stretch, vector, scores + stretch.first * job.count, job.count);
          });
        };
        const Index own = index % shares, first = job.rows * own / shares, last = job.rows * (own + 1) / shares;
        if (part) part.walk(first, last, [&](auto key) { part.rotate_in(key); }, work, [](auto) {});
        if (!part) done = false;
      }
    });
  });
  return done;
}

bool combine(const Combine& task, Pool& pool) {
  const Coded& job = task.coded;
  const Parts parts(job, pool);
  const Index size = job.runs * job.length;
  std::atomic<bool> done{true};
  const auto add = [&](int, Index index, Index begin, Index end, float* sums) {
    with_bits(job.codebook.bits, [&](auto bits) {
      Part<bits> part(job, parts, index);
      const float* const weights =
          part_of<float>(job, job.other, part.net, job.count * job.rows) + part.first * job.rows;
      const auto work = [&](const Stretch& stretch) {
        in_groups(part.count, [&](auto m, Index vector) { combine_stretch<m>(part, stretch, vector, weights); });
      };
      if (part) part.walk(begin, end, [](auto) {}, work, [&](auto key) { part.rotate_out(key, sums); });
      if (!part) done = false;
    });
  };
  const auto write = [&](Index index, const float* sums) {
    const Index first = parts.first(index), count = min(job.count - first, Parts::kGroup);
    std::memcpy(task.sums + (parts.net(index) * job.count + first) * size, sums, count * size * sizeof(float));
  };
  return sum_over_samples<float>(pool, parts.workers, parts.count, job.rows, parts.most * size, add, write) && done;
}

}  // namespace
}  // namespace ffbjax
