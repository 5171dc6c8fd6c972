// One net's layers, forwards and backwards, on a tile of samples that stays in the cache.
//
// A vector holds neighbouring units of one sample, so any batch fills the vectors and nothing is
// transposed. Slopes are repacked as [depth, group, 2, pitch] with the scale folded in: entry
// [layer, d, side, j] takes unit j to unit j ^ d. Those that serve only a sample or two are read where they lie.
#pragma once

#include "butterflies.h"
#include "ends.h"
#include "stack_job.h"
#include "turns.h"

namespace ffbjax {
namespace {

template <class S>
class Layers {
  using T = typename S::Scalar;
  using V = typename S::V;
  static constexpr typename S::Lanes kLanes{};

 public:
  explicit Layers(const Stack& stack)
      : width_(stack.width),
        depth_(stack.depth),
        group_(stack.group),
        outputs_(stack.outputs),
        pitch_(padded<T>(width_)),
        scale_(T(stack.scale)),
        kept_(S::lanes) {
    while (kept_ < outputs_) kept_ *= 2;
  }

  Index layer_size() const { return 2 * group_ * pitch_; }
  Index packed_size() const { return depth_ * layer_size(); }

  void pack(const T* __restrict slopes, T* __restrict packed) const {
    each_slope([=, scale = scale_](Index given, Index own) { packed[own] = scale * slopes[given]; });
  }
  void unpack_gradient(const T* __restrict packed, T* __restrict slopes) const {
    each_slope([=, scale = scale_](Index given, Index own) { slopes[given] = scale * packed[own]; });
  }

  // Runs the net on a tile. `a` is scratch for two arrays of padded(rows * width).
  void forward(const Tile<T>& tile, const Ends<S>& ends, T* a) const {
    if constexpr (kWithWeights<S> == 16) {
      if (tile.packed && group_ == 1 && depth_ > 1 && Turns<S>::suits(width_)) return forward_by_turns(tile, ends, a);
    }
    const Index rows = tile.rows, size = rows * width_;
    T* b = a + padded<T>(size);
    const T* x = tile.samples->inputs;
    const T* const bias = tile.biased ? tile.samples->bias : nullptr;
    // A head that does all of a row can add a whole net's biases, which saves two passes.
    const bool head_adds = ends.gains() && tile.packed && group_ == 1 && width_ <= kWithWeights<S> * S::lanes;
    if (ends.gains()) {
      if (ends.in_dim() < width_ || !tile.packed) ends.repeat(tile, a), x = a;
      // Gains are slopes that are the same on both sides.
      transform(Activate{x, ends.gains(), width_, 0, head_adds ? bias : nullptr}, a, size, width_);
      x = a;
    }
    if (!tile.packed) {
      for (Index row = 0; row < rows; ++row) {
        T* const to = a + row * width_;
        add_bias(ends.gains() ? to : tile.samples[row].inputs, tile.samples[row].bias, to, width_);
      }
      x = a;
    } else if (bias && !head_adds) {
      add_bias(x, bias, a, size), x = a;
    }
    for (Index layer = 0; layer < depth_; ++layer) {
      const bool last = layer + 1 == depth_, folds = last && kept_ < width_;
      const T* const slopes = tile.packed ? tile.packed + layer * layer_size() : nullptr;
      if (last && head_adds && outputs_ == width_) {
        return transform(Activate{x, slopes, width_, pitch_, tile.samples->out_bias}, tile.outputs, size, width_);
      }
      if (group_ > 1) std::swap(a, b);
      T* const y = last && kept_ == outputs_ && !ends.gains() ? tile.outputs : a;
      if (!slopes) apply_unpacked(x, tile, layer, y, folds);
      else if (folds) fold_packed(x, slopes, y, rows);
      else apply(x, slopes, y, size, tile.ahead(layer));
      if (folds) transform(Copy<S>{y}, y, rows * kept_, kept_);
      x = y;
    }
    if (x != tile.outputs) ends.write(tile, x, kept_);
  }

  // Adds the samples' gradients to `d_bias` and `d_packed`, and returns those of the inputs.
  // `scratch` holds depth + 1 arrays of padded(size) elements: the layers' inputs, then the cotangent.
  const T* backward(const T* inputs, const T* bias, const T* packed, const T* d_outputs, T* d_bias, T* d_packed,
                    Index size, T* scratch) const {
    const Index apart = padded<T>(size);
    add_bias(inputs, bias, scratch, size);
    for (Index layer = 0; layer + 1 < depth_; ++layer) {
      T* const x = scratch + layer * apart;
      apply(x, packed + layer * layer_size(), x + apart, size, nullptr);
    }
    T* g = scratch + depth_ * apart;
    for (Index row = 0; row < size; row += width_, d_outputs += outputs_) {
      std::memcpy(g + row, d_outputs, outputs_ * sizeof(T));
      std::memset(g + row + outputs_, 0, (kept_ - outputs_) * sizeof(T));
      transform(Copy<S>{g + row}, g + row, kept_, kept_);
      for (Index done = kept_; done < width_; done *= 2) std::memcpy(g + row + done, g + row, done * sizeof(T));
    }
    for (Index layer = depth_ - 1; layer >= 0; --layer) {
      T* const x = scratch + layer * apart;
      const Index at = layer * layer_size();
      if (group_ == 1) pull_single(x, g, packed + at, d_packed + at, size);
      else with_group([&](auto near) { pull_grouped(x, g, packed + at, d_packed + at, size, near); });
      if (layer) transform(Copy<S>{x}, g, size, width_);
    }
    for (Index row = 0; row < size; row += width_) add_bias(scratch + row, d_bias, d_bias, width_);
    return scratch;
  }

 private:
  // The same as `forward`, with one pass for each layer.
  void forward_by_turns(const Tile<T>& tile, const Ends<S>& ends, T* a) const {
    const Index size = tile.rows * width_, whole_layers = depth_ - (kept_ < width_);
    const T *x = tile.samples->inputs, *bias = tile.biased ? tile.samples->bias : nullptr;
    Index layer = 0;
    if (ends.gains()) {
      if (ends.in_dim() < width_) ends.repeat(tile, a), x = a;
      head<S, Turns<S>::kLow, true>(Activate{x, ends.gains(), width_, 0}, a, 0, size);
    } else {
      if (bias) add_bias(x, bias, a, size), x = a;
      head<S, Turns<S>::kLow, true>(Activate{x, tile.packed, width_, pitch_}, a, 0, size, tile.ahead(layer++));
    }
    Turns<S> turns(a, size, width_);
    for (; layer < whole_layers; ++layer) {
      turns.next(layer ? nullptr : bias, tile.packed + layer * layer_size(), tile.ahead(layer));
    }
    if (outputs_ == width_) return turns.finish(tile.samples->out_bias, tile.outputs);
    turns.finish(nullptr, a);
    if (layer < depth_) {
      fold_packed(a, tile.packed + layer * layer_size(), a, tile.rows);
      transform(Copy<S>{a}, a, tile.rows * kept_, kept_);
    }
    ends.write(tile, a, kept_);
  }

  // Calls visit(given, own) with each slope's place in the caller's array and in the packed one.
  template <class Visit>
  FFBJAX_INLINE void each_slope(Visit visit) const {
    const Index width = width_, group = group_, pitch = pitch_, layers = depth_;
    const auto both_sides = [&](Index given, Index own) { visit(given, own), visit(given + 1, own + pitch); };
    for (Index layer = 0; layer < layers; ++layer) {
      const Index given = layer * 2 * group * width, own = layer * 2 * group * pitch;
      if (group == 1) {  // the same as below, in a form that compilers vectorise
        for (Index j = 0; j < width; ++j) both_sides(given + 2 * j, own + j);
        continue;
      }
      for (Index d = 0; d < group; ++d) {
        for (Index j = 0; j < width; ++j) {
          both_sides(given + 2 * ((j ^ d) * group + (j & (group - 1))), own + 2 * d * pitch + j);
        }
      }
    }
  }

  void add_bias(const T* inputs, const T* bias, T* x, Index size) const {
    for (Index at = 0, mask = width_ - 1; at < size; at += S::lanes) {
      S::store(x + at, S::load(inputs + at) + S::load(bias + (at & mask)));
    }
  }

  static FFBJAX_INLINE V single(const T* x, const T* slopes, Index j, Index pitch) {
    const V v = S::load(x + j);
    return v * S::by_sign(v, S::load(slopes + j), S::load(slopes + pitch + j));
  }

  // Calls f with the sequence of the distances d that stay within both a group and a vector.
  template <class F>
  FFBJAX_INLINE void with_group(F f) const {
    with_radix<S::lanes>(log2(group_), [&](auto size) { f(std::make_integer_sequence<int, size>{}); });
  }

  template <int... D>
  FFBJAX_INLINE V grouped(const T* x, const T* slopes, Index j, std::integer_sequence<int, D...>) const {
    V sum{};
    for (Index far = 0; far < group_; far += S::lanes) {
      sum += (S::template swap<D>(single(x, slopes + 2 * (far + D) * pitch_, j ^ far, pitch_), kLanes) + ...);
    }
    return sum;
  }

  // A reader that applies the activation on the way into the transform.
  struct Activate {
    const T *x, *slopes;
    Index width, pitch;
    const T* bias = nullptr;
    FFBJAX_INLINE auto from(Index at) const {
      return [start = x + at, own = slopes + (at & (width - 1)), pitch = pitch](Index row, Index i) {
        return single(start + row, own, i, pitch);
      };
    }
    FFBJAX_INLINE V finish(V v) const { return v; }
  };

  // The same with each sample's slopes from the caller's array, `offset` into its net's.
  struct ActivateUnpacked {
    const T* x;
    const Sample<T>* samples;
    Index offset;
    int bits;  // of the width
    T scale;
    FFBJAX_INLINE auto from(Index at) const {
      const Index row = at >> bits;
      const T* const pairs = samples[row].slopes + offset + 2 * (at - (row << bits));
      return [start = x + at, pairs, scale = scale](Index, Index i) {
        const V v = S::load(start + i);
        return v * (scale * S::by_sign_of_pairs(v, pairs + 2 * i, kLanes));
      };
    }
    FFBJAX_INLINE V finish(V v) const { return v; }
  };

  // Scalar code sees only rows shorter than a vector, so nothing more is compiled for it.
  template <int kLeast = 1, class Read>
  __attribute__((noinline)) static void transform(const Read& read, T* y, Index size, Index length,
                                                  const T* ahead = nullptr) {
    if constexpr (S::lanes > 1) transform_rows<S, sizeof(V) == 64, kLeast>(read, y, size, length, T(1), ahead);
    else with_radix<Widest<T>::lanes / 2>(log2(length), [&](auto radix) { head<S, radix>(read, y, 0, size); });
  }

  // y = H @ activation(x). Without groups, y may be x.
  __attribute__((noinline)) void apply(const T* x, const T* slopes, T* y, Index size, const T* ahead) const {
    if (group_ == 1) return transform(Activate{x, slopes, width_, pitch_}, y, size, width_, ahead);
    with_group([&, layers = *this](auto near) {
      for (Index row = 0; row < size; row += layers.width_) {
        for (Index j = 0; j < layers.width_; j += S::lanes)
          S::store(y + row + j, layers.grouped(x + row, slopes, j, near));
      }
    });
    transform(Copy<S>{y}, y, size, width_);
  }

  // The same, or else `fold`, for rows of over eight vectors whose slopes are not packed.
  void apply_unpacked(const T* x, const Tile<T>& tile, Index layer, T* y, bool folds) const {
    if constexpr (S::lanes > 1) {
      const ActivateUnpacked read{x, tile.samples, layer * 2 * width_, log2(width_), scale_};
      if (folds) fold(tile.rows, y, [=](Index row, Index j) { return read.from(row)(0, j); });
      else transform<8>(read, y, tile.rows * width_, width_);
    }
  }

  // Inlined, its loops would run short of registers.
  __attribute__((noinline)) void fold_packed(const T* x, const T* slopes, T* y, Index rows) const {
    const Index pitch = pitch_;
    if (group_ == 1) return fold(rows, y, [=](Index row, Index j) { return single(x + row, slopes, j, pitch); });
    with_group(
        [&](auto near) { fold(rows, y, [=](Index row, Index j) { return grouped(x + row, slopes, j, near); }); });
  }

  // Row by row, y = the sum of the runs of `kept_` units that read(row's offset, unit) gives. Its transform
  // is the first `kept_` outputs of the whole row's.
  template <class Read>
  void fold(Index rows, T* y, Read read) const {
    const Index width = width_, kept = kept_;
    for (Index row = 0; row < rows; ++row) {
      for (Index j = 0; j < kept; j += S::lanes) {
        V sum = read(row * width, j);
        for (Index run = kept; run < width; run += kept) sum += read(row * width, run + j);
        S::store(y + row * kept + j, sum);
      }
    }
  }

  // Takes the cotangent g back through the activation, and leaves the result in place of x. Unlike
  // the forward pass, it must tell -0 from a negative number.
  void pull_single(T* x, const T* g, const T* slopes, T* d_slopes, Index size) const {
    const Index width = width_, pitch = pitch_;
    for (Index row = 0; row < size; row += width, x += width, g += width) {
      for (Index j = 0; j < width; j += S::lanes) {
        S::store(x + j, pull(S::load(x + j), S::load(g + j), slopes + j, d_slopes + j, pitch));
      }
    }
  }

  template <int... D>
  void pull_grouped(T* x, const T* g, const T* slopes, T* d_slopes, Index size,
                    std::integer_sequence<int, D...>) const {
    const Index width = width_, group = group_, pitch = pitch_;
    for (Index at = 0; at < size; at += S::lanes) {
      const V v = S::load(x + at);
      V sum{};
      for (Index far = 0, j = at & (width - 1); far < group; far += S::lanes, j += 2 * S::lanes * pitch) {
        const V cotangent = S::load(g + (at ^ far));
        ((sum += pull(v, S::template swap<D>(cotangent, kLanes), slopes + j + 2 * D * pitch,
                      d_slopes + j + 2 * D * pitch, pitch)),
         ...);
      }
      S::store(x + at, sum);
    }
  }

  static FFBJAX_INLINE V pull(V x, V cotangent, const T* slopes, T* d_slopes, Index pitch) {
    const V product = x * cotangent;
    S::store(d_slopes, S::load(d_slopes) + (x < 0 ? product : V{}));
    S::store(d_slopes + pitch, S::load(d_slopes + pitch) + (x < 0 ? V{} : product));
    return cotangent * (x < 0 ? S::load(slopes) : S::load(slopes + pitch));
  }

  Index width_, depth_, group_, outputs_, pitch_;
  T scale_;
  Index kept_;  // the shortest transform that gives all the outputs and fills a vector
};

}  // namespace
}  // namespace ffbjax
