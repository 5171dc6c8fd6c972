// The k rows of least cost for each query. Costs are always taken in floats, so no screen changes a result.
#pragma once

#include <algorithm>

#include "products.h"
#include "screen.h"

namespace ffbjax {
namespace {

// A cost and a row, as one number with the same order.
struct Entry {
  std::uint64_t order = ~std::uint64_t{0};  // worse than any row

  static Entry of(float cost, Index row) {
    std::uint32_t bits;
    std::memcpy(&bits, &(cost += 0), 4);
    return {std::uint64_t(cost != cost ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31) << 32 | std::uint32_t(row)};
  }
  float cost() const {
    const std::uint32_t high = std::uint32_t(order >> 32), bits = high >> 31 ? high ^ 1u << 31 : ~high;
    float cost;
    std::memcpy(&cost, &bits, 4);
    return cost;
  }
  bool operator<(const Entry& other) const { return order < other.order; }
};

// A heap has the worst of its k entries first.
void offer(Entry* heap, Index k, Entry entry) {
  if (!(entry < heap[0])) return;
  std::pop_heap(heap, heap + k);
  heap[k - 1] = entry;
  std::push_heap(heap, heap + k);
}

// `inside` is 1 for the elements of a rotated run, and 0 for its padding.
template <bool kEuclidean, int B>
__attribute__((noinline)) float cost(const Part<B>& part, const Stretch& stretch, Index row, const float* vector,
                                     const float* inside) {
  using S = Floats;
  constexpr int kBlock = Part<B>::kBlock;
  static_assert(kBlock == 4);
  S::V total{};
  for (Index run = 0; run < part.job.runs; ++run) {
    const float root = stretch.roots[row * part.job.runs + run], *const query = vector + run * part.run_pitch;
    const std::uint8_t* codes = stretch.rows[row] + run * part.run_bytes;
    S::V sums[kBlock] = {};
    for (Index at = 0; at < part.run_pitch; at += kBlock * kLanes, codes += kBlock * kLanes * B / 8) {
      part.fetch_next(codes);
      FFBJAX_UNROLL
      for (int i = 0; i < kBlock; ++i) {
        const S::V levels = part.levels(codes, i), own = S::load(query + at + i * kLanes);
        const S::V gap = own - levels * (S::load(inside + at + i * kLanes) * (root * root));
        sums[i] += kEuclidean ? gap * gap : own * levels;
      }
    }
    const S::V sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    total += kEuclidean ? sum : sum * -root * root;
  }
  return S::sum(total);
}

// For any codes: the products of `score`, whose rounding the bounds allow for, rule out most rows.
template <int B, class Worst, class Offer>
bool screen_in_floats(Part<B>& part, Index begin, Index end, bool euclidean, const float* inside, Worst worst,
                      Offer offer) {
  const Scratch<float> zeros(1, part.pitch), scores(1, Stretch::kMost * part.count);
  if (!zeros || !scores) return false;
  std::memset(zeros[0], 0, part.pitch * sizeof(float));
  float own_squares[Parts::kGroup];
  const auto enter = [&](auto key) {
    part.rotate_in(key);
    for (Index vector = 0; vector < part.count; ++vector) {
      double sum = 0;
      for (Index i = 0; i < part.pitch; ++i) sum += part.rotated(vector)[i] * part.rotated(vector)[i];
      own_squares[vector] = float(sum);
    }
  };
  const float kept = (euclidean ? 1 : 0) - 1e-4f, gain = euclidean ? 2 : 1;
  const auto work = [&](const Stretch& stretch) {
    in_groups(part.count,
              [&](auto m, Index vector) { score_stretch<m>(part, stretch, vector, scores[0], part.count); });
    for (Index row = 0; row < stretch.count; ++row) {
      const float squares = cost<true>(part, stretch, row, zeros[0], inside);
      for (Index vector = 0; vector < part.count; ++vector) {
        const float bound = kept * (squares + own_squares[vector]) - gain * scores[0][row * part.count + vector];
        if (!(bound > worst(vector))) offer(stretch, vector, row);
      }
    }
  };
  part.walk(begin, end, enter, work, [](auto) {});
  return bool(part);
}

// Offers rows `begin` to `end` to the heaps of a part's queries.
template <int B>
bool search(const Nearest& task, Part<B>& part, Index begin, Index end, Entry* heaps) {
  const Scratch<float> inside(1, part.run_pitch);
  if (!part || !inside) return false;
  for (Index i = 0; i < part.run_pitch; ++i)
    inside[0][i] = i - i % kLanes + Levels<B>::code_in(i % kLanes) < part.job.length;

  const auto try_row = [&](const Stretch& stretch, Index vector, Index row) {
    const float found =
        (task.euclidean ? cost<true, B> : cost<false, B>)(part, stretch, row, part.rotated(vector), inside[0]);
    offer(heaps + vector * task.k, task.k, Entry::of(found, stretch.first + row));
  };
  const auto worst = [&](Index vector) { return heaps[vector * task.k].cost(); };
#ifdef FFBJAX_SCREENS
  if constexpr (B <= 4) {
    const auto screened = [&](auto vnni) {
      Screen<B, vnni> screen(part, task.euclidean);
      const auto work = [&](const Stretch& stretch) {
        screen.run(stretch, worst, [&](Index vector, Index row) { try_row(stretch, vector, row); });
      };
      if (screen) part.walk(begin, end, [&](auto key) { part.rotate_in(key), screen.prepare(); }, work, [](auto) {});
      return screen && part;
    };
    // Longer sums of bytes could overflow.
    if (part.job.runs == 1 && part.size <= 1 << 15) {
      return Bytes::has_vnni() ? screened(std::bool_constant<kLanes == 16>{}) : screened(std::false_type{});
    }
  }
#endif
  if (part.count > 2) return screen_in_floats(part, begin, end, task.euclidean, inside[0], worst, try_row);
  const auto work = [&](const Stretch& stretch) {
    for (Index vector = 0; vector < part.count; ++vector) {
      for (Index row = 0; row < stretch.count; ++row) try_row(stretch, vector, row);
    }
  };
  part.walk(begin, end, [&](auto key) { part.rotate_in(key); }, work, [](auto) {});
  return bool(part);
}

bool nearest(const Nearest& task, Pool& pool) {
  const Coded& job = task.coded;
  const Parts parts(job, pool);
  const Index k = task.k, size = parts.most * k;
  std::atomic<bool> done{true};
  const auto find = [&](int, Index index, Index begin, Index end, Entry* heaps) {
    std::fill(heaps, heaps + size, Entry{});
    with_bits(job.codebook.bits, [&](auto bits) {
      Part<bits> part(job, parts, index);
      if (!search(task, part, begin, end, heaps)) done = false;
    });
  };
  const auto merge = [&](Entry* heaps, const Entry* others) {
    for (Index i = 0; i < size; ++i) offer(heaps + i / k * k, k, others[i]);
  };
  const auto write = [&](Index index, Entry* heaps) {
    const Index first = parts.first(index), at = (parts.net(index) * job.count + first) * k;
    for (Index i = 0; i < min(job.count - first, Parts::kGroup) * k; ++i) {
      if (i % k == 0) std::sort_heap(heaps + i, heaps + i + k);
      task.costs[at + i] = heaps[i].cost(), task.indices[at + i] = std::int32_t(heaps[i].order);
    }
  };
  return reduce_over_samples<Entry>(pool, parts.workers, parts.count, job.rows, size, find, merge, write) && done;
}

}  // namespace
}  // namespace ffbjax
