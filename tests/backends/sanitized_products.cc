#include "products_variant.cc"
#include "rotation_variant.cc"
#include "sanitized.h"
#include "wht_variant.cc"

// The right answers come from the rows as the decoder gives them, which sanitized_rotation.cc checks.
void check(int bits, Index rows, Index runs, Index length, Index count, Index keys_apart) {
  const Index size = runs * length, words = (size + 31) / 32 + 1, k = std::min<Index>(rows, 5);
  std::vector<float> levels(1 << (bits - 1)), roots(rows * runs), x(rows * size);
  for (std::size_t i = 0; i < levels.size(); ++i) levels[i] = (i + 0.4f) / levels.size();
  for (float& root : roots) root = 0.5f + random_bits() % 8 / 8.f;
  std::vector<std::uint8_t> packed(rows * runs * ((length * bits + 7) / 8));
  for (auto& byte : packed) byte = random_bits();
  std::vector<std::uint32_t> keys(2 * rows), signs(rows * 3 * words);
  for (Index i = 0; i < 2 * rows; ++i) keys[i] = i / 2 / keys_apart + i % 2;
  const ffbjax::Codebook codebook{bits, levels.data()};
  run(ffbjax::DrawSigns{keys.data(), signs.data(), rows, 3, words});
  run(ffbjax::Decode{{rows, 1, runs, length, signs.data(), 3, words, 1, nullptr},
                     codebook,
                     packed.data(),
                     roots.data(),
                     ffbjax::Type::kFloat32,
                     1e30f,
                     x.data()});

  const Wide vectors = integers(count * size, 3), weights = integers(count * rows, 3);
  Wide scores(rows * count), sums(count * size), distances(count * rows), least;
  for (Index i = 0; i < count * rows * size; ++i) {
    const Index vector = i / size / rows, row = i / size % rows, at = i % size;
    scores[row * count + vector] += x[row * size + at] * vectors[vector * size + at];
    sums[vector * size + at] += x[row * size + at] * weights[vector * rows + row];
    distances[vector * rows + row] += std::pow(x[row * size + at] - vectors[vector * size + at], 2);
  }
  Unaligned<float> q(vectors), w(weights), found_scores(Wide(scores.size())), found_sums(Wide(sums.size()));
  std::vector<float> costs(count * k);
  std::vector<std::int32_t> indices(count * k);
  const auto coded = [&](const float* other) {
    return ffbjax::Coded{0,
                         nullptr,
                         rows,
                         runs,
                         length,
                         3,
                         count,
                         codebook,
                         keys_apart >= rows,
                         {packed.data()},
                         {roots.data()},
                         {keys.data()},
                         {other}};
  };
  run(ffbjax::Score{coded(q.data()), found_scores.data()});
  run(ffbjax::Combine{coded(w.data()), found_sums.data()});
  run(ffbjax::Nearest{coded(q.data()), k, true, costs.data(), indices.data()});
  Wide named;
  for (Index i = 0; i < count * k; ++i) named.push_back(distances.at(i / k * rows + indices[i]));
  for (auto own = distances.begin(); own != distances.end(); own += rows) {
    std::sort(own, own + rows);
    least.insert(least.end(), own, own + k);
  }
  expect(near(found_scores.data(), scores, 1e-10) && near(found_sums.data(), sums, 1e-10), "products", bits, rows,
         length);
  expect(near(costs.data(), least, 1e-11) && near(costs.data(), named, 1e-11), "nearest", bits, rows, length);
}

int main() {
  for (int bits = 1; bits <= 8; ++bits) {
    check(bits, 1, 1, 17, 2, 1);
    check(bits, 131, 1, 129, 6, 50);
    check(bits, 70, 3, 19, 1, 70);
  }
  check(4, 3000, 1, 64, 9, 3000);
  check(2, 66, 1, 40, 131, 66);
  return report();
}
