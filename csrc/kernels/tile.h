// The register tile behind every matmul: up to kTileRows rows by kColumns columns of exact int32 sums.
#pragma once

#include "kernels/elementwise.h"

namespace foveal::FOVEAL_ISA {

constexpr int kColumns = 2 * kLanes;
// The left operand is laid out [chunks, kTileRows, kChunk], so that one pointer reaches all its rows.
constexpr int kTileChunk = kTileRows * kChunk;

// The int16 weights of two neighbouring inputs, for the low and the high half of the columns.
struct PairWeights {
  Ints low, high;
};

// One chunk of the right operand: two vectors of int16 pairs, and the distance to the next pair's.
struct Strips {
  const int16_t *low, *high;
  int64_t stride;
  PairWeights operator[](int pair) const {
    return {load<Ints>(low + pair * stride), load<Ints>(high + pair * stride)};
  }
};

// The chunks of a right operand that is laid out [pairs, kColumns, 2].
struct Panel {
  const int16_t* values;
  Strips operator()(int chunk) const {
    const int16_t* first = values + chunk * kChunk * kColumns;
    return {first, first + 2 * kLanes, 2 * kColumns};
  }
};

constexpr int kAheadBytes = 4096;

// Asks for weights some way ahead of those being read.
template <int Bytes>
inline void prefetch_ahead(const void* reading) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(reading) + kAheadBytes;
#pragma GCC unroll 16
  for (int offset = 0; offset < Bytes; offset += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset));
  }
}

// While a block's tiles read the same weights one after another, each asks for its share of those that come
// next. Left to the first tile alone, memory would stand idle during the others.
class Prefetcher {
 public:
  static constexpr int kBytes = kChunk * kColumns * 2;  // that a tile reads between two calls

  Prefetcher(Pass pass, int64_t group_bytes, int64_t panel_bytes) {
    const int tiles = ceil_div(pass.block_rows, kTileRows);
    lines_ = ceil_div(kBytes / 64, tiles);
    distance_ = tiles == 1                                ? kAheadBytes
                : pass.end - pass.begin < pass.block_rows ? panel_bytes
                                                          : group_bytes;
  }

  Prefetcher of_tile(int first_row) const {
    Prefetcher own = *this;
    own.distance_ += first_row / kTileRows * lines_ * 64;
    return own;
  }

  void operator()(const void* reading) const {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(reading) + distance_;
    for (int line = 0; line < lines_; ++line)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64 * line));
  }

 private:
  int64_t distance_;
  int lines_;
};

// Adds a tile's scaled products to its rows' sums.
struct AddScaled {
  const float *row_scales, *column_scales;
  Rows<float> sums;

  void operator()(int row, Floats low, Floats high) const {
    float* out = sums[row];
    const Floats scale = splat(row_scales[row]);
    store(out, fma(low * load(column_scales), scale, load(out)));
    store(out + kLanes, fma(high * load(column_scales + kLanes), scale, load(out + kLanes)));
  }
};

// By value, the arguments would be copied in wider pieces than they were just stored in, which stalls.
template <int Height, class Right, class Finish>
[[gnu::noinline]] void multiply_rows(const int16_t* left, int chunks, const Right& right,
                                     const Finish& given) {
  Ints low[Height] = {}, high[Height] = {};
  for (int chunk = 0; chunk < chunks; ++chunk, left += kTileChunk) {
    const auto strips = right(chunk);
#pragma GCC unroll 8
    for (int pair = 0; pair < kChunk / 2; ++pair) {
      const auto [right_low, right_high] = strips[pair];
#pragma GCC unroll 16
      for (int row = 0; row < Height; ++row) {
        const Ints inputs = splat_pair(left + row * kChunk + 2 * pair);
        add_pair_products(low[row], inputs, right_low);
        add_pair_products(high[row], inputs, right_high);
      }
    }
  }
  const Finish finish = given;  // which its stores cannot alias
#pragma GCC unroll 16
  for (int row = 0; row < Height; ++row) finish(row, to_floats(low[row]), to_floats(high[row]));
}

// Calls finish(row, low columns, high columns) with the sums of each row.
template <int Height = kTileRows, class Right, class Finish>
inline void multiply_tile(int rows, const int16_t* left, int chunks, const Right& right,
                          const Finish& finish) {
  if constexpr (Height > 1) {
    if (rows < Height) return multiply_tile<Height - 1>(rows, left, chunks, right, finish);
  }
  multiply_rows<Height>(left, chunks, right, finish);
}

}  // namespace foveal::FOVEAL_ISA
