// The register tile of 8-bit matmuls. Each 32-bit lane holds a quad: the bytes of four inputs.
//
// It is compiled against an instruction set's quads.h, which provides:
//   add_quad_products(sum, inputs, weights)   for signed inputs and the weights as they are stored
//   kWeightOffset                             added to weights where the instruction needs them unsigned
//   kShortSums                                whether a lane holds two 16-bit sums, and not one of 32 bits
#pragma once

#include "kernels/tile.h"
#include "quads.h"

namespace foveal::FOVEAL_ISA {
namespace {  // instruction sets that share a simd.h differ in these

// The inputs that share a scale, and so one integer sum.
constexpr int kByteGroup = kShortSums ? kSpan : kGroup;
constexpr int kSpanBytes = kSpan * kColumns;  // of a panel

// The largest magnitude in an even number of vectors. It compares bit patterns, among which NaN is the
// largest.
inline float peak_of(const Floats* x, int vectors) {
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints peaks{};
#pragma GCC unroll 8
  for (int i = 0; i < vectors; i += 2) peaks = larger(peaks, larger((Ints)abs(x[i]), (Ints)abs(x[i + 1])));
  const Ints infinite = Ints{} + 0x7f800000;
  return max_lane((Floats)(peaks > infinite ? infinite : peaks));
}

// One group of some rows, times the same group of a panel.
struct ByteProduct {
  ByteRows left;  // from the first row of that group on
  const int8_t* right;
  int spans;
  const float* column_scales;
  float* sums;  // [rows, kColumns]

  ByteProduct from(int row) const {
    return {left.from(row), right, spans, column_scales, sums + row * kColumns};
  }

  void add(int row, Ints low, Ints high) const {
    const AddScaled add_scaled{left.scales, column_scales, {sums, kColumns}};
    add_scaled(row, to_floats(whole_sums(low)), to_floats(whole_sums(high)));
  }
};

template <int Height>
[[gnu::noinline]] void multiply_quads(const ByteProduct& given, bool streamed) {
  ByteProduct product = given;  // a copy, which the stores cannot alias
  const int8_t *left = product.left.values, *right = product.right;
  for (int span = 0; span < product.spans;) {
    Ints low[Height], high[Height];
#pragma GCC unroll 16
    for (int row = 0; row < Height; ++row) low[row] = high[row] = Ints{} + product.left.starts[row];
    do {
#pragma GCC unroll 1
      for (int part = 0; part < 2; ++part, left += kSpan / 2, right += kSpanBytes / 2) {
        if (streamed) prefetch_ahead<kSpanBytes / 2>(right);
#pragma GCC unroll 8
        for (int quad = 0; quad < kSpan / 8; ++quad) {
          const Ints right_low = load<Ints>(right + quad * 4 * kColumns);
          const Ints right_high = load<Ints>(right + quad * 4 * kColumns + 4 * kLanes);
#pragma GCC unroll 16
          for (int row = 0; row < Height; ++row) {
            const Ints inputs = splat_pair(reinterpret_cast<const int16_t*>(left + row * kSpan + 4 * quad));
            add_quad_products(low[row], inputs, right_low);
            add_quad_products(high[row], inputs, right_high);
          }
        }
      }
      left += (product.left.rows - 1) * kSpan;
    } while (++span < product.spans && !kShortSums);
#pragma GCC unroll 16
    for (int row = 0; row < Height; ++row) product.add(row, low[row], high[row]);
    // Short sums have scales for each span.
    product.left.starts += product.left.rows, product.left.scales += product.left.rows;
    product.column_scales += kColumns;
  }
}

// A tile that is `streamed` is the only one to read its weights, and asks for them as it goes.
template <int Height = kMostTileRows>
void multiply_quad_tile(int rows, const ByteProduct& product, bool streamed) {
  if constexpr (Height > 1) {
    if (rows < Height) return multiply_quad_tile<Height - 1>(rows, product, streamed);
  }
  multiply_quads<Height>(product, streamed);
}

}  // namespace
}  // namespace foveal::FOVEAL_ISA
