#include "bands_variant.cc"
#include "sanitized.h"

// The outputs, from the definition.
Wide plain_bands(const ffbjax::Bands& job, const Wide& x, const Wide& down, const Wide& up) {
  const Index n = job.width;
  const auto band = [&](const double* weights, Index taps, const Wide& from) {
    Wide to(n);
    for (Index i = 0; i < taps * n; ++i) to[i % n] += weights[i] * from[(i % n + i / n) % n];
    return to;
  };
  Wide y(job.batch * job.out_dim);
  for (Index row = 0; row < job.batch; ++row) {
    double* const own = &y[row * job.out_dim];
    for (Index stage = 0; stage < job.depth; ++stage) {
      Wide z(n);
      double squares = 0;
      for (Index i = 0; i < n; ++i) z[i] = x[row * job.in_dim + i % job.in_dim] + (stage ? own[i % job.in_dim] : 0);
      for (Index i = 0; i < job.in_dim; ++i) squares += z[i] * z[i] / job.in_dim;
      const double* const weights = &up[stage * job.branches * job.up_taps * n];
      Wide h = band(weights, job.up_taps, z);
      if (job.branches == 2) {
        Wide other = band(weights + job.up_taps * n, job.up_taps, z);
        plain_wht(h, n, 1), plain_wht(other, n, 1);
        for (Index i = 0; i < n; ++i) h[i] *= other[i] / std::sqrt(squares + 1e-6);
      }
      plain_wht(h, n, 1);
      h = band(&down[stage * job.down_taps * n], job.down_taps, h);
      for (Index i = 0; i < n; ++i) own[i % job.out_dim] += job.scale * h[i];
    }
  }
  return y;
}

// Each cotangent is held to a central difference along one direction.
template <class T>
void check(Index batch, Index in_dim, Index out_dim, Index width, Index depth, Index branches, Index up, Index down) {
  std::array<Wide, 3> values = {integers(batch * in_dim, 3), integers(depth * down * width, 1),
                                integers(depth * branches * up * width, 1)};
  for (double& x : values[0]) x += 0.5;
  const Wide d_y = integers(batch * out_dim, 2);
  Unaligned<T> x(values[0]), downs(values[1]), ups(values[2]), cotangent(d_y), y(d_y);
  std::array<Unaligned<T>, 3> found = {x, downs, ups};
  const auto type = sizeof(T) == 4 ? ffbjax::Type::kFloat32 : ffbjax::Type::kFloat64;
  const ffbjax::Bands job{type,        0,
                          nullptr,     batch,
                          in_dim,      out_dim,
                          width,       depth,
                          branches,    up,
                          down,        0.05 / width / width,
                          {x.data()},  {downs.data()},
                          {ups.data()}};
  run(ffbjax::BandsForward{job, y.data()});
  run(ffbjax::BandsBackward{job, {cotangent.data()}, found[0].data(), found[1].data(), found[2].data()});
  expect(near(y.data(), plain_bands(job, values[0], values[1], values[2]), 1e-10), "bands", batch, width, branches);

  for (int which = 0; which < 3; ++which) {
    const Wide direction = integers(values[which].size(), 1);
    double slope = 0, squares = 0;
    for (const double step : {1e-6, -1e-6}) {
      auto moved = values;
      for (std::size_t i = 0; i < direction.size(); ++i) moved[which][i] += step * direction[i];
      const Wide outputs = plain_bands(job, moved[0], moved[1], moved[2]);
      for (std::size_t i = 0; i < d_y.size(); ++i) slope += outputs[i] * d_y[i] / (2 * step);
    }
    for (std::size_t i = 0; i < direction.size(); ++i) {
      const double own = found[which].data()[i];
      slope -= own * direction[i], squares += own * own;
    }
    expect(slope * slope <= 1e-8 * squares, "bands' cotangent", which, width, branches);
  }
}

int main() {
  for (const auto& [batch, size, width, up, down] : std::vector<std::array<Index, 5>>{
           {1, 3, 16, 8, 16}, {5, 16, 16, 1, 1}, {301, 37, 128, 3, 7}, {9, 1000, 8192, 4, 8}}) {
    check<float>(batch, size, size, width, 3, 2, up, down);
    check<double>(batch, size, size, width, 2, 2, up, down);
    check<float>(batch, size, width - 3, width, 1, 1, up, down);
  }
  return report();
}
