// The int16 tile by Winograd's inner product, for processors with vector pipes that add but do not multiply.
//
// (x0 + y1)(x1 + y0) = x0 y0 + x1 y1 + x0 x1 + y0 y1. The last two terms belong to a row and to a column
// alone, so a sum can start at minus those. One multiply and two adds then do the work of two multiplies.
// The sums may wrap on their way, and end as exactly those of the plain tile.
#pragma once

#include "kernels/tile.h"

namespace foveal::FOVEAL_ISA {

// Both operands stay within this, so that the sum of two elements fits 16 bits.
constexpr float kMaxSummand = 16383.f;

// A chunk's pair p is crossed with its pair p + kHalfPairs, for p below kCrossed. Any others are multiplied
// plainly, so that the adders are no busier than the multipliers.
constexpr int kHalfPairs = kChunk / 4;
#ifdef FOVEAL_WINOGRAD
constexpr int kCrossed = FOVEAL_WINOGRAD;
#else
constexpr int kCrossed = kHalfPairs;
#endif
constexpr int kPlainPairs = 2 * (kHalfPairs - kCrossed);
static_assert(kPlainPairs <= 2, "only the last pair of each half can be plain");

// What a tile's sums start at: a number for each row, plus one for each column.
struct Starts {
  const int32_t *rows, *columns;
};

// Of a row or a column whose chunks lie `chunk_stride` apart.
inline int32_t start_of(const int16_t* values, int chunks, int chunk_stride) {
  if (!kWinograd) return 0;
  using Half = int16_t __attribute__((vector_size(kChunk)));
  using Products = uint32_t __attribute__((vector_size(2 * kChunk)));
  Products sums{};
  for (int chunk = 0; chunk < chunks; ++chunk, values += chunk_stride) {
    sums += __builtin_convertvector(load<Half>(values), Products) *
            __builtin_convertvector(load<Half>(values + kChunk / 2), Products);
  }
  uint32_t start = 0;
  for (int i = 0; i < 2 * kCrossed; ++i) start -= sums[i];
  return start;
}

// Writes the starts of all the columns of a right operand.
template <class Right>
inline void start_columns(const Right& right, int chunks, int32_t* starts) {
  if (!kWinograd) return;
  Ints low[kCrossed] = {}, high[kCrossed] = {};
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const auto strips = right(chunk);
#pragma GCC unroll 4
    for (int pair = 0; pair < kCrossed; ++pair) {
      const PairWeights first = strips[pair], second = strips[pair + kHalfPairs];
      add_pair_products(low[pair], first.low, second.low);
      add_pair_products(high[pair], first.high, second.high);
    }
  }
  Wrapping low_start{}, high_start{};
#pragma GCC unroll 4
  for (int pair = 0; pair < kCrossed; ++pair) {
    low_start -= (Wrapping)low[pair];
    high_start -= (Wrapping)high[pair];
  }
  store(starts, low_start);
  store(starts + kLanes, high_start);
}

template <class Right, class Finish>
[[gnu::always_inline]] inline void multiply_crossed(const int16_t* left, int chunks, const Right& right,
                                                    Starts starts, const Finish& given) {
  const auto plus = [](Ints a, Ints b) { return (Ints)((Words)a + (Words)b); };
  Ints low[kTileRows], high[kTileRows];
#pragma GCC unroll 16
  for (int row = 0; row < kTileRows; ++row) {
    low[row] = (Ints)(load<Wrapping>(starts.columns) + uint32_t(starts.rows[row]));
    high[row] = (Ints)(load<Wrapping>(starts.columns + kLanes) + uint32_t(starts.rows[row]));
  }
  for (int chunk = 0; chunk < chunks; ++chunk, left += kTileChunk) {
    const auto strips = right(chunk);
#pragma GCC unroll 4
    for (int pair = 0; pair < kCrossed; ++pair) {
      const int plain_pair = kHalfPairs - 1 + pair % 2 * kHalfPairs;
      const PairWeights first = strips[pair], second = strips[pair + kHalfPairs], plain = strips[plain_pair];
#pragma GCC unroll 16
      for (int row = 0; row < kTileRows; ++row) {
        const int16_t* inputs = left + row * kChunk;
        const Ints x0 = splat_pair(inputs + 2 * pair), x1 = splat_pair(inputs + 2 * (pair + kHalfPairs));
        const Ints low0 = plus(x0, second.low), high0 = plus(x0, second.high);
        const Ints low1 = plus(x1, first.low), high1 = plus(x1, first.high);
        add_pair_products(low[row], low0, low1);
        add_pair_products(high[row], high0, high1);
        if (pair >= kPlainPairs) continue;
        const Ints x2 = splat_pair(inputs + 2 * plain_pair);
        add_pair_products(low[row], x2, plain.low);
        add_pair_products(high[row], x2, plain.high);
      }
    }
  }
  const Finish finish = given;  // which its stores cannot alias
#pragma GCC unroll 16
  for (int row = 0; row < kTileRows; ++row) finish(row, to_floats(low[row]), to_floats(high[row]));
}

template <class Right, class Finish>
[[gnu::noinline]] void call_crossed(const int16_t* left, int chunks, const Right& right, Starts starts,
                                    const Finish& finish) {
  multiply_crossed(left, chunks, right, starts, finish);
}

// As the plain `multiply_tile`, which takes over for lower tiles and where the columns have no starts.
template <class Right, class Finish>
inline void multiply_tile(int rows, const int16_t* left, int chunks, const Right& right, Starts starts,
                          const Finish& finish) {
  if constexpr (kWinograd) {
    if (rows >= kTileRows && starts.columns) return call_crossed(left, chunks, right, starts, finish);
  }
  multiply_tile(rows, left, chunks, right, finish);
}

}  // namespace foveal::FOVEAL_ISA
