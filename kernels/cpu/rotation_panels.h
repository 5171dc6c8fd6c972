// How a rotation's runs are shared among threads, and taken a few at a time while they are in the cache.
#pragma once

#include <atomic>

#include "butterflies.h"
#include "rotation_job.h"
#include "workers.h"

namespace ffbjax {
namespace {

// Covers [0, size) with calls to work(begin, count), on as many threads as that many elements deserve.
template <class Work>
void in_strips(Pool& pool, Index size, Work work) {
  constexpr Index kStrip = 4096;
  share(pool, size > kStrip ? workers_for(pool, size) : 1, ceil_div(size, kStrip),
        [&](int, Index begin, Index end) { work(begin * kStrip, min(end * kStrip, size) - begin * kStrip); });
}

// Neighbouring runs that go through every round together.
struct Panel {
  static constexpr Index kMostRuns = 128;
  Pool& pool;  // which may help with this one panel
  int worker;
  Index first, count;
  Index bits[kMostRuns];  // where each run's signs for the first round begin
};

class Panels {
 public:
  Panels(const Rotation& rotation, Pool& pool)
      : rotation_(rotation), pool_(pool), total_(rotation.keys * rotation.rows * rotation.runs) {
    const Index n = rotation.length, for_factor = rotation.factor ? ceil_div(Panel::kMostRuns * rotation.order, n) : 1;
    runs_ = min(min(total_, Panel::kMostRuns), max(for_factor, kElements / n));
    workers_ = workers_for(pool, total_ * n * rotation.rounds * (1 + rotation.order / 16));
    // Too few long runs to go round: all the threads work on each.
    within_ = total_ % workers_ && total_ < 4 * workers_ && workers_for(pool, n) > 1;
    workers_ = within_ ? 1 : int(min(workers_, total_));
  }

  int workers() const { return workers_; }
  Index runs() const { return runs_; }
  Index elements() const { return runs_ * rotation_.length; }

  // Calls work(panel) for each, and returns whether all of those did.
  template <class Work>
  bool each(Work work) const {
    std::atomic<bool> done{true};
    share(pool_, workers_, total_, [&](int worker, Index begin, Index end) {
      const Rotation& r = rotation_;
      Alone alone;
      Panel panel{within_ ? pool_ : alone, worker, begin, 0, {}};
      Index run = begin % r.runs, row = begin / r.runs % r.rows, key = begin / r.runs / r.rows;
      for (; panel.first < end; panel.first += runs_) {
        panel.count = min(runs_, end - panel.first);
        for (Index i = 0; i < panel.count; ++i) {
          panel.bits[i] = key * r.rounds * r.words * 32 + run * r.length;
          if (++run == r.runs) run = 0, ++row;
          if (row == r.rows) row = 0, ++key;
        }
        if (!work(panel)) done = false;
      }
    });
    return done;
  }

 private:
  static constexpr Index kElements = 2048;
  const Rotation& rotation_;
  Pool& pool_;
  Index total_, runs_;
  int workers_;
  bool within_;
};

}  // namespace
}  // namespace ffbjax
