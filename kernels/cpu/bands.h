// The layers of ffbjax.nn: all stages on a tile of samples that stays in the cache.
#pragma once

#include <cmath>

#include "band.h"
#include "bands_job.h"
#include "nets.h"

namespace ffbjax {
namespace {

template <class T>
class Stages {
  using S = Widest<T>;
  using V = typename S::V;

 public:
  explicit Stages(const Bands& job)
      : job_(job),
        width_(job.width),
        gated_(job.branches == 2),
        band_(job.width, max(job.up_taps, job.down_taps)),
        pitch_(band_.pitch()),
        rows_(min(job.batch, max(8, kBlockBytes / 2 / sizeof(T) / job.width))),
        array_(band_.margin() + rows_ * pitch_) {}

  Index rows() const { return rows_; }
  Index up_size() const { return job_.depth * job_.branches * job_.up_taps * width_; }
  Index down_size() const { return job_.depth * job_.down_taps * width_; }
  Index scratch_size(bool backward) const { return (backward ? job_.depth + 1 : 1) * kArrays * array_; }

  void forward(const T* x, const T* up, const T* down, T* y, Index rows, T* scratch) const {
    const Stage own = stage(scratch, 0);
    std::memset(y, 0, rows * job_.out_dim * sizeof(T));
    for (Index index = 0; index < job_.depth; ++index) {
      rise(own, x, index ? y : nullptr, up + index * job_.branches * job_.up_taps * width_, rows);
      descend(own, down + index * job_.down_taps * width_, own.left, y, rows);
    }
  }

  // Runs the stages again, and then back. `columns` and `d_columns` are as `by_columns` gives them.
  void backward(const T* x, const T* up, const T* down, const T* columns, const T* d_y, T* d_x, T* d_columns,
                Index rows, T* scratch) const {
    const Index in_dim = job_.in_dim, out_dim = job_.out_dim, up_step = job_.up_taps * width_;
    const Stage d = stage(scratch, job_.depth);
    std::memset(d_x, 0, rows * in_dim * sizeof(T));  // meanwhile, the outputs so far
    for (Index index = 0; index < job_.depth; ++index) {
      const Stage own = stage(scratch, index);
      rise(own, x, index ? d_x : nullptr, up + index * job_.branches * up_step, rows);
      if (index + 1 < job_.depth) descend(own, down + index * job_.down_taps * width_, d.left, d_x, rows);
    }
    std::memset(d_x, 0, rows * in_dim * sizeof(T));
    for (Index index = job_.depth - 1; index >= 0; --index) {
      const Stage own = stage(scratch, index);
      for (Index row = 0; row < rows; ++row) {
        const T* const later = gated_ ? d_x + row * in_dim : nullptr;
        tile(d_y + row * out_dim, later, out_dim, d.input + row * pitch_);
      }
      const Index down_at = up_size() + index * job_.down_taps * width_;
      band_.pull(columns + down_at, job_.down_taps, own.hidden, d.input, d.hidden, false, d_columns + down_at, rows);
      for (Index row = 0; row < rows; ++row) pull_middle(own, d, row, d_x + row * in_dim);
      for (Index branch = 0; branch < job_.branches; ++branch) {
        const Index at = (index * job_.branches + branch) * up_step;
        band_.pull(columns + at, job_.up_taps, own.input, branch ? d.right : d.left, d.input, branch, d_columns + at,
                   rows);
      }
      for (Index row = 0; row < rows; ++row) fold(d.input + row * pitch_, in_dim, d_x + row * in_dim);
    }
  }

  // All of a net's weights as `Band::pull` takes them, those going up first.
  void by_columns(const T* up, const T* down, T* columns) const {
    band_.by_columns(up, columns, job_.depth * job_.branches, job_.up_taps, false);
    band_.by_columns(down, columns + up_size(), job_.depth, job_.down_taps, false);
  }

  void by_rows(const T* columns, T* up, T* down) const {
    band_.by_columns(columns, up, job_.depth * job_.branches, job_.up_taps, true);
    band_.by_columns(columns + up_size(), down, job_.depth, job_.down_taps, true);
  }

 private:
  // What a stage computes for a tile: its tiled input, the two sides of its gate, and what goes down.
  struct Stage {
    T *input, *left, *right, *hidden;
  };
  static constexpr Index kArrays = 4;

  Stage stage(T* scratch, Index index) const {
    T* const first = scratch + index * kArrays * array_ + band_.margin();
    return {first, first + array_, first + 2 * array_, first + 3 * array_};
  }

  // From x, plus y unless it is null, to `hidden`.
  void rise(const Stage& own, const T* x, const T* y, const T* up, Index rows) const {
    const Index size = job_.in_dim;
    for (Index row = 0; row < rows; ++row) {
      tile(x + row * size, y ? y + row * size : nullptr, size, own.input + row * pitch_);
    }
    band_.apply(up, job_.up_taps, own.input, own.left, rows);
    if (gated_) band_.apply(up + job_.up_taps * width_, job_.up_taps, own.input, own.right, rows);
    for (Index at = 0; at < rows * pitch_; at += pitch_) {
      T *const left = own.left + at, *const right = own.right + at, *const hidden = own.hidden + at;
      if (gated_) {
        const T gain = inverse_rms(own.input + at);
        mix(left, left), mix(right, right);
        for (Index i = 0; i < width_; i += S::lanes)
          S::store(hidden + i, S::load(left + i) * gain * S::load(right + i));
      }
      mix(gated_ ? hidden : left, hidden, T(job_.scale));
    }
  }

  // Adds the stage's outputs to y.
  void descend(const Stage& own, const T* down, T* spare, T* y, Index rows) const {
    band_.apply(down, job_.down_taps, own.hidden, spare, rows);
    for (Index row = 0; row < rows; ++row) fold(spare + row * pitch_, job_.out_dim, y + row * job_.out_dim);
  }

  // From the cotangent of a row's `hidden` to those of its bands' results. The norm's part is added to d_x.
  void pull_middle(const Stage& own, const Stage& d, Index row, T* __restrict d_x) const {
    const Index at = row * pitch_;
    T *const d_left = d.left + at, *const d_right = d.right + at;
    mix(d.hidden + at, d_left, T(job_.scale));
    if (!gated_) return;
    const T* const input = own.input + at;
    const T gain = inverse_rms(input);
    V d_gain{};
    for (Index i = 0; i < width_; i += S::lanes) {
      const V d_product = S::load(d_left + i) * gain, right = S::load(own.right + at + i);
      const V to_right = d_product * S::load(own.left + at + i);
      S::store(d_left + i, d_product * right), S::store(d_right + i, to_right);
      d_gain += to_right * right;
    }
    mix(d_left, d_left), mix(d_right, d_right);
    const T pull = S::sum(d_gain) * gain * gain / job_.in_dim;
    for (Index i = 0; i < job_.in_dim; ++i) d_x[i] -= pull * input[i];
  }

  __attribute__((noinline)) void mix(const T* src, T* dst, T scale = 1) const {
    // `transform` would prefetch past a long row, and so take lines from the next thread's scratch.
    if (width_ > 16 * S::lanes) transform_rows<S, false, 8>(Copy<S>{src}, dst, width_, width_, scale);
    else transform(src, dst, width_, width_, 1, scale);
  }

  T inverse_rms(const T* x) const {
    V squares{};
    Index i = 0;
    for (; i + S::lanes <= job_.in_dim; i += S::lanes) squares += S::load(x + i) * S::load(x + i);
    T sum = S::sum(squares);
    for (; i < job_.in_dim; ++i) sum += x[i] * x[i];
    return 1 / std::sqrt(sum / job_.in_dim + T(1e-6));
  }

  // Repeats a, plus b unless it is null, up to the width.
  FFBJAX_INLINE void tile(const T* a, const T* b, Index size, T* to) const {
    for (Index at = 0; at < width_; at += size) {
      each(min(size, width_ - at),
           [&](auto s, Index i) { s.store(to + at + i, b ? s.load(a + i) + s.load(b + i) : s.load(a + i)); });
    }
  }

  // The transpose of `tile`, added to `to`.
  FFBJAX_INLINE void fold(const T* from, Index size, T* to) const {
    for (Index at = 0; at < width_; at += size) {
      each(min(size, width_ - at), [&](auto s, Index i) { s.store(to + i, s.load(to + i) + s.load(from + at + i)); });
    }
  }

  // Calls f(simd, i) on whole vectors, and then on single elements.
  template <class F>
  static FFBJAX_INLINE void each(Index size, F f) {
    Index i = 0;
    for (; i + S::lanes <= size; i += S::lanes) f(S{}, i);
    for (; i < size; ++i) f(Simd<T, 1>{}, i);
  }

  const Bands& job_;
  Index width_;
  bool gated_;
  Band<S> band_;
  Index pitch_, rows_, array_;
};

int workers_for(const Pool& pool, const Bands& job) {
  return workers_for(pool, 4 * count_nets(job) * job.batch * job.width * job.depth * job.branches);
}

template <class T>
bool forward_as(const BandsForward& task, Pool& pool) {
  const Bands& job = task.bands;
  if (count_nets(job) * job.batch == 0) return true;
  const Stages<T> stages(job);
  const int workers = workers_for(pool, job);
  const Index tiles = ceil_div(job.batch, stages.rows());
  const Scratch<T> scratch(workers, stages.scratch_size(false));
  if (!scratch) return false;
  share(pool, workers, count_nets(job) * tiles, [&](int worker, Index begin, Index end) {
    for (Index tile = begin; tile < end; ++tile) {
      const Index net = tile / tiles, row = tile % tiles * stages.rows();
      stages.forward(part_of<T>(job, job.inputs, net, job.batch * job.in_dim) + row * job.in_dim,
                     part_of<T>(job, job.up, net, stages.up_size()), part_of<T>(job, job.down, net, stages.down_size()),
                     static_cast<T*>(task.outputs) + (net * job.batch + row) * job.out_dim,
                     min(stages.rows(), job.batch - row), scratch[worker]);
    }
  });
  return true;
}

template <class T>
bool backward_as(const BandsBackward& task, Pool& pool) {
  const Bands& job = task.bands;
  const Stages<T> stages(job);
  const int workers = workers_for(pool, job);
  const Index size = stages.up_size() + stages.down_size();
  // One allocation, which malloc keeps for the next call. It would hand several back to the system.
  const Index columns_at = stages.scratch_size(true), unwanted_at = columns_at + size;
  const Scratch<T> scratch(workers, unwanted_at + stages.rows() * job.in_dim);
  const auto pull = [&](int worker, Index net, Index begin, Index end, T* sum) {
    const T* const inputs = part_of<T>(job, job.inputs, net, job.batch * job.in_dim);
    const T* const d_outputs = part_of<T>(job, task.d_outputs, net, job.batch * job.out_dim);
    const T* const up = part_of<T>(job, job.up, net, stages.up_size());
    const T* const down = part_of<T>(job, job.down, net, stages.down_size());
    T *const columns = scratch[worker] + columns_at, *const unwanted = scratch[worker] + unwanted_at;
    stages.by_columns(up, down, columns);
    for (Index row = begin; row < end; row += stages.rows()) {
      T* const d_x = task.d_inputs ? static_cast<T*>(task.d_inputs) + (net * job.batch + row) * job.in_dim : unwanted;
      stages.backward(inputs + row * job.in_dim, up, down, columns, d_outputs + row * job.out_dim, d_x, sum,
                      min(stages.rows(), end - row), scratch[worker]);
    }
  };
  const auto write = [&](Index net, const T* sum) {
    stages.by_rows(sum, static_cast<T*>(task.d_up) + net * stages.up_size(),
                   static_cast<T*>(task.d_down) + net * stages.down_size());
  };
  return scratch && sum_over_samples<T>(pool, workers, count_nets(job), job.batch, size, pull, write);
}

bool bands_forward(const BandsForward& task, Pool& pool) {
  return task.bands.type == Type::kFloat32 ? forward_as<float>(task, pool) : forward_as<double>(task, pool);
}

bool bands_backward(const BandsBackward& task, Pool& pool) {
  return task.bands.type == Type::kFloat32 ? backward_as<float>(task, pool) : backward_as<double>(task, pool);
}

}  // namespace
}  // namespace ffbjax
