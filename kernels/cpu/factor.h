// Multiplying by a dense matrix of signs, a panel of columns at a time: by cyclic.h, or in a quarter of the additions.
//
// Four inputs have only eight signed sums, up to an overall sign. Those are tabulated for each run of
// four, and an output adds one entry per run.
#pragma once

#include <optional>

#include "cyclic.h"

namespace ffbjax {
namespace {

template <class T>
class Factor {
  using S = Widest<T>;
  using V = typename S::V;
  static constexpr int kVectors = 8;  // independent sums: enough to keep the adders busy
  static constexpr Index kRuns = (24 << 10) / (8 * kVectors * sizeof(V));  // whose tables fit the first-level cache
  static constexpr Index W = S::lanes, kPanel = kVectors * W;

 public:
  // For arrays of [slabs, order, columns]. See Wht::factor for the codes.
  Factor(const std::uint8_t* codes, Index order, Index columns, T scale)
      : codes_(codes),
        order_(order),
        runs_(ceil_div(order, 4)),
        columns_(columns),
        scale_(scale),
        transposes_(columns < W && W % columns == 0 && order * columns >= W) {
    if (Cyclic<T>::describes(codes)) cyclic_.emplace(codes, order), width_ = transposes_ ? columns * W : W;
  }

  // Columns are taken this many at a time.
  Index width() const { return width_; }

  // A packed panel, and then a table and partial sums.
  Index scratch_size() const {
    return 4 * runs_ * width_ + (cyclic_ ? cyclic_->scratch_size() : (8 * kRuns + 4 * runs_) * kPanel);
  }

  // Multiplies columns `begin` to `end`, counted through all the slabs, in place. `begin` is the start of a panel.
  void apply(T* data, Index begin, Index end, T* packed) const {
    T* const scratch = packed + 4 * runs_ * width_;
    for (Index column = begin; column < end; column += width_) {
      const Index count = min(width_, end - column);
      if (order_ >= 4 && count == width_ && column % columns_ + width_ <= columns_) {
        multiply(data + offset(column), columns_, count, scratch);
        continue;
      }
      if (order_ < 4 || count < width_) std::memset(packed, 0, 4 * runs_ * width_ * sizeof(T));
      move<true>(data, packed, column, count);
      multiply(packed, width_, count, scratch);
      move<false>(data, packed, column, count);
    }
  }

 private:
  Index offset(Index column) const { return column / columns_ * order_ * columns_ + column % columns_; }

  void multiply(T* rows, Index pitch, Index count, T* scratch) const {
    if (!cyclic_) return panel(rows, pitch, scratch);
    for (Index at = 0; at < count; at += W) cyclic_->apply(rows + at, pitch, scale_, scratch);
  }

  // Packs a panel that straddles slabs, or unpacks it. Slabs narrower than a vector each take a lane.
  template <bool kPacks>
  void move(T* data, T* packed, Index begin, Index count) const {
    Index done = 0;
    for (; transposes_ && done + columns_ * W <= count; done += columns_ * W) {
      transpose<kPacks>(data + offset(begin + done), packed + done);
    }
    for (Index some; done < count; done += some) {
      some = min(count - done, columns_ - (begin + done) % columns_);
      T* const piece = data + offset(begin + done);
      for (Index row = 0; row < order_; ++row) {
        T *from = piece + row * columns_, *to = packed + row * width_ + done;
        if (!kPacks) std::swap(from, to);
        if (some == 1) *to = *from;
        else std::memcpy(to, from, some * sizeof(T));
      }
    }
  }

  template <bool kPacks>
  void transpose(T* slabs, T* packed) const {
    const Index size = order_ * columns_, width = width_, shift = log2(columns_), mask = columns_ - 1;
    for (Index next = 0; next < size; next += W) {
      const Index at = min(next, size - W);  // the last block may overlap the one before
      const auto place = [=](int i, bool in_packed) {
        return in_packed ? packed + ((at + i) >> shift) * width + ((at + i) & mask) * W : slabs + i * size + at;
      };
      V v[W];
      FFBJAX_UNROLL
      for (int i = 0; i < W; ++i) v[i] = S::load(place(i, !kPacks));
      S::transpose(v);
      FFBJAX_UNROLL
      for (int i = 0; i < W; ++i) S::store(place(i, kPacks), v[i]);
    }
  }

  void panel(T* rows, Index pitch, T* table) const {
    T* const partial = table + 8 * kRuns * kPanel;
    for (Index first = 0; first < runs_; first += kRuns) {
      const Index runs = min(kRuns, runs_ - first);
      tabulate(rows + 4 * first * pitch, pitch, runs, table);
      const T* const from = first ? partial : nullptr;
      if (first + runs < runs_) add_up(table, first, runs, from, partial, kPanel, 1);
      else add_up(table, first, runs, from, rows, pitch, scale_);
    }
  }

  static void tabulate(const T* rows, Index pitch, Index runs, T* table) {
    for (Index run = 0; run < runs; ++run, rows += 4 * pitch, table += 8 * kPanel) {
      FFBJAX_UNROLL
      for (Index at = 0; at < kPanel; at += S::lanes) {
        const V a = S::load(rows + at), b = S::load(rows + pitch + at);
        const V c = S::load(rows + 2 * pitch + at), d = S::load(rows + 3 * pitch + at);
        const V low[] = {a + b, a - b}, high[] = {c + d, c - d};
        FFBJAX_UNROLL
        for (int code = 0; code < 8; ++code) {
          const V first = low[code & 1], second = high[(code >> 1 ^ code >> 2) & 1];
          S::store(table + code * kPanel + at, code & 2 ? first - second : first + second);
        }
      }
    }
  }

  // to = scale * (from + each row's entries for these runs).
  void add_up(const T* table, Index first, Index runs, const T* from, T* to, Index pitch, T scale) const {
    static constexpr T kSigns[16] = {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1};
    const Index order = order_, all_runs = runs_;
    const std::uint8_t* codes = codes_ + first;
    for (Index row = 0; row < order; ++row, codes += all_runs, to += pitch) {
      V sums[kVectors];
      FFBJAX_UNROLL
      for (int i = 0; i < kVectors; ++i) sums[i] = from ? S::load(from + row * kPanel + i * S::lanes) : V{};
      const T* own = table;
      for (Index run = 0; run < runs; ++run, own += 8 * kPanel) {
        const T* const entry = own + (codes[run] & 7) * kPanel;
        const V sign = S::splat(kSigns[codes[run]]);
        FFBJAX_UNROLL
        for (int i = 0; i < kVectors; ++i) sums[i] += sign * S::load(entry + i * S::lanes);
      }
      FFBJAX_UNROLL
      for (int i = 0; i < kVectors; ++i) S::store(to + i * S::lanes, sums[i] * scale);
    }
  }

  const std::uint8_t* codes_;
  Index order_, runs_, columns_, width_ = kPanel;
  T scale_;
  bool transposes_;
  std::optional<Cyclic<T>> cyclic_;
};

}  // namespace
}  // namespace ffbjax
