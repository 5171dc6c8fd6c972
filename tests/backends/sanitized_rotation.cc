#include "rotation_variant.cc"
#include "sanitized.h"
#include "wht_variant.cc"

using ffbjax::Type;
using Words = std::vector<std::uint32_t>;

Wide plain_rotation(Wide x, const ffbjax::Rotation& r) {
  const Index n = r.length, window = Index{1} << int(std::log2(n)), rest = n - window;
  for (Index run = 0; run < r.keys * r.rows * r.runs; ++run) {
    double* const y = x.data() + run * n;
    for (Index round = 0; round < r.rounds; ++round) {
      const std::uint32_t* const signs = r.signs + (run / r.runs / r.rows * r.rounds + round) * r.words;
      for (Index start = 0; start <= rest; start += rest ? rest : 1) {
        Wide part(window);
        for (Index i = 0, bit = run % r.runs * n + start; i < window; ++i, ++bit) {
          part[i] = (signs[bit / 32] >> bit % 32 & 1 ? -1 : 1) * y[start + i] / std::sqrt(window);
        }
        plain_wht(part, window, 1);
        std::copy(part.begin(), part.end(), y + start);
      }
      for (Index i = 0; i < rest; ++i) {
        y[i] = (y[i] + y[i + window]) * M_SQRT1_2, y[i + window] = y[i] - M_SQRT2 * y[i + window];
      }
    }
  }
  return x;
}

template <class T>
void check_rotation(Type type, const ffbjax::Rotation& r, const Wide& x, const Wide& y) {
  Unaligned<T> src(x), dst(Wide(x.size()));
  run(ffbjax::Rotate{r, false, type, src.data(), dst.data()});
  const bool there = near(dst.data(), y, 1e-11);
  run(ffbjax::Rotate{r, true, type, dst.data(), dst.data()});
  expect(there && near(dst.data(), x, 1e-11), "rotation", r.rows, r.runs, r.length);
}

// Evenly spaced levels will do. The error falls with their number.
void check_codes(const ffbjax::Rotation& r, const Wide& x, int bits, bool halves) {
  std::vector<float> levels(1 << (bits - 1)), roots(x.size() / r.length);
  for (Index i = 0; i < Index(levels.size()); ++i) levels[i] = (i + 0.5f) * 5 / levels.size();
  std::vector<std::uint8_t> packed(roots.size() * ((r.length * bits + 7) / 8));
  Unaligned<float> wide(x);
  std::vector<std::uint16_t> narrow(x.size());
  ffbjax::narrow(Type::kFloat16, wide.data(), narrow.data(), x.size());
  const Type type = halves ? Type::kFloat16 : Type::kFloat32;
  void* const data = halves ? static_cast<void*>(narrow.data()) : wide.data();
  run(ffbjax::Encode{r, {bits, levels.data()}, false, type, data, packed.data(), roots.data()});
  std::memset(data, 0, x.size() * (halves ? 2 : 4));
  run(ffbjax::Decode{r, {bits, levels.data()}, packed.data(), roots.data(), type, 65504, data});
  if (halves) ffbjax::widen(type, narrow.data(), wide.data(), x.size());
  expect(near(wide.data(), x, std::fmin(0.6, 16 * std::pow(0.25, bits))), "codes", bits, r.runs, r.length);
}

int main() {
  std::vector<std::array<Index, 4>> shapes = {{1, 1, 1, 1 << 18}, {1, 1, 1, 1 << 17}, {1, 1, 1, 150001},
                                              {3, 50, 3, 129},    {1, 2, 1, 8192},    {2, 70, 2, 12}};
  for (Index length : {1, 3, 8, 16, 17, 32, 63, 64, 128, 256, 512, 1000, 2049, 4096}) {
    shapes.push_back({2, 2, 3, length});
  }
  int turn = 0;
  for (const auto& [keys, rows, runs, length] : shapes) {
    const Index rounds = 1 + ++turn % 3, words = (runs * length + 31) / 32 + 1;
    const Words data(2 * keys, turn);
    Words signs(keys * rounds * words);
    run(ffbjax::DrawSigns{data.data(), signs.data(), keys, rounds, words});
    expect(std::equal(signs.begin(), signs.begin() + rounds * words, signs.end() - rounds * words), "signs", keys,
           rounds, words);
    for (auto& word : signs) word ^= random_bits();

    ffbjax::Rotation r{keys, rows, runs, length, signs.data(), rounds, words, 1, nullptr};
    const Wide x = integers(keys * rows * runs * length, 9), y = plain_rotation(x, r);
    check_rotation<float>(Type::kFloat32, r, x, y);
    check_rotation<double>(Type::kFloat64, r, x, y);
    for (int bits = 1; bits <= 8; ++bits) {
      if (length < 10000 || bits == 3) check_codes(r, x, bits, (bits + turn) % 2);
    }
    const std::uint8_t sylvester[] = {0, 5, 6, 3};  // of order 4, as a factor
    r.order = 4, r.factor = sylvester;
    if (length >= 4 && !(length & (length - 1))) check_rotation<float>(Type::kFloat32, r, x, y);
  }
  return report();
}
