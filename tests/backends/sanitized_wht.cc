#include "sanitized.h"
#include "wht_variant.cc"

template <class T>
void check_wht(ffbjax::Type type, Index slabs, Index order, Index length, Index inner) {
  const Index span = length * inner, runs = (order + 3) / 4;
  const Wide x = integers(slabs * order * span, 2);
  Wide rows = x, y(x.size());
  plain_wht(rows, length, inner);
  std::vector<std::uint8_t> codes(order * runs);  // any signs will do
  for (auto& code : codes) code = order > 1 ? random_bits() % 16 : 0;
  for (Index at = 0; at < Index(y.size()); ++at) {
    for (Index row = at / span % order, j = 0; j < order; ++j) {
      const int code = codes[row * runs + j / 4], negative = (code >> 3 ^ code << 1 >> j % 4) & 1;
      y[at] += (negative ? -0.5 : 0.5) * rows[at + (j - row) * span];
    }
  }
  Threads threads;
  ffbjax::BorrowedPool pool(threads);
  const auto run = [&](ffbjax::Type as, const void* src, void* dst) {
    const ffbjax::Wht wht{as, src, dst, slabs, length, inner, order, order > 1 ? codes.data() : nullptr, 0.5};
    ffbjax::run<ffbjax::Isa::portable>(wht, pool);
  };
  Unaligned<T> src(x), dst(Wide(x.size()));
  if (type == ffbjax::Type::kFloat32 || type == ffbjax::Type::kFloat64) {
    run(type, src.data(), dst.data());
    run(type, src.data(), src.data());
    expect(src == y && dst == y, "wht", order, length, inner);
  } else if constexpr (sizeof(T) == 4) {
    std::vector<std::uint16_t> halves(x.size()), expected(x.size());
    ffbjax::narrow(type, src.data(), halves.data(), x.size());
    ffbjax::narrow(type, Unaligned<T>(y).data(), expected.data(), x.size());
    run(type, halves.data(), halves.data());
    expect(halves == expected, "16-bit wht", order, length, inner);
  }
}

// With a flat spectrum the convolution changes nothing. Each row then takes its own slot, less the next input.
template <class T>
void check_cyclic(ffbjax::Type type, Index slabs, int order, int size, Index inner) {
  std::vector<std::uint8_t> factor(1);  // at an odd address
  const auto put = [&](auto... values) {
    (factor.insert(factor.end(), (std::uint8_t*)&values, (std::uint8_t*)(&values + 1)), ...);
  };
  const auto term = [&](T weight, std::int16_t index, std::int16_t ends = 0) { put(weight, index, ends); };
  put(-1, size);
  for (int block = 0; block < size; ++block) put(T(std::cos(block)), T(std::sin(block)));
  for (int root = 0; root < size; ++root) put(T(1) / size, T(0));
  for (int slot = 0; slot < 2 * size; ++slot) term(slot < order, 2 * size + slot % order);
  for (int row = 0; row < order; ++row) term(1, row), term(-1, 2 * size + (row + 1) % order), term(0, 0), term(0, 0, 1);

  const Index slab = order * inner;
  const Wide x = integers(slabs * slab, 2);
  Wide y(x.size());
  for (Index at = 0; at < Index(y.size()); ++at) y[at] = x[at] - x[at - at % slab + (at + inner) % slab];
  Unaligned<T> data(x);
  run(ffbjax::Wht{type, data.data(), data.data(), slabs, 1, inner, order, factor.data() + 1, 1});
  expect(near(data.data(), y, 1e-11), "cyclic", order, size, inner);
}

int main() {
  using ffbjax::Type;
  for (int size : {64, 128, 256, 1024}) {
    for (Index inner : {1, 2, 3, 32}) {
      check_cyclic<float>(Type::kFloat32, 37, size - 4, size, inner);
      check_cyclic<double>(Type::kFloat64, 37, size - 4, size, inner);
    }
  }
  std::vector<std::array<Index, 4>> shapes = {{1, 1, 1 << 18, 1},  {2, 1, 1 << 15, 3}, {1, 1, 2, 100003},
                                              {1, 12, 1 << 14, 1}, {1000, 1, 256, 1},  {900, 12, 16, 1},
                                              {300, 12, 2, 1},     {150, 20, 1, 1}};
  for (Index length = 1; length <= 1 << 14; length *= 2) shapes.push_back({3, 1, length, 1});
  for (Index inner : {2, 3, 8, 16, 33}) {
    for (Index length : {1, 2, 128, 2048}) shapes.push_back({3, 1, length, inner});
  }
  for (Index order : {2, 12, 140}) {
    for (Index length : {1, 8, 32, 256}) {
      shapes.push_back({order * length > 4096 ? 1 : 7, order, length, 1 + length % 3});
    }
  }
  for (const auto& [slabs, order, length, inner] : shapes) {
    for (Type type : {Type::kFloat16, Type::kBfloat16, Type::kFloat32})
      check_wht<float>(type, slabs, order, length, inner);
    check_wht<double>(Type::kFloat64, slabs, order, length, inner);
  }
  return report();
}
