// Tables of floats, and the kinds of values that fill them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "ops.h"

namespace foveal::testing {

struct Table {
  int64_t rows = 0, width = 0;
  std::vector<float> values;

  Table() = default;
  Table(int64_t rows, int64_t width) : rows(rows), width(width), values(rows * width, NAN) {}

  float* operator[](int64_t row) { return values.data() + row * width; }
  const float* operator[](int64_t row) const { return values.data() + row * width; }
  Rows<const float> in(int64_t first = 0) const { return {(*this)[first], width}; }
  Rows<float> out(int64_t first = 0) { return {(*this)[first], width}; }
};

inline bool same_bits(const Table& a, const Table& b, int64_t first, int64_t count) {
  return std::memcmp(a[first], b[first], count * a.width * sizeof(float)) == 0;
}
inline bool same_bits(const Table& a, const Table& b) { return same_bits(a, b, 0, a.rows); }

inline bool has_nan(const Table& table, int64_t row) {
  return std::any_of(table[row], table[row + 1], [](float x) { return std::isnan(x); });
}

enum Kind {
  kNormal,
  kHeavyTailed,
  kAllEqual,   // parallel rows, whose sums come nearest to overflow
  kTwoSpikes,  // both halves of one multiply-add at the largest int16
};
constexpr Kind kKinds[] = {kNormal, kHeavyTailed, kAllEqual, kTwoSpikes};
constexpr float kNotFinite[] = {NAN, INFINITY, -INFINITY};

inline std::minstd_rand generator;

inline Table draw(Kind kind, int64_t rows, int64_t width, float scale = 1) {
  std::normal_distribution<float> normal;
  Table table(rows, width);
  for (int64_t row = 0; row < rows; ++row) {
    float* x = table[row];
    for (int64_t i = 0; i < width; ++i) {
      x[i] = scale * (kind == kAllEqual ? 1 : kind == kTwoSpikes ? -(i < 2) : normal(generator));
      if (kind == kHeavyTailed) x[i] *= (i == width / 2 ? 300 : 1) / (std::abs(normal(generator)) + 0.01f);
    }
  }
  return table;
}

// [rows, dim]: cosines, then sines.
inline Table draw_rotation(int64_t rows, int dim) {
  Table table = draw(kNormal, rows, dim, 3);
  for (int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < dim / 2; ++i) {
      table[row][dim / 2 + i] = std::sin(table[row][i]);
      table[row][i] = std::cos(table[row][i]);
    }
  }
  return table;
}

}  // namespace foveal::testing
