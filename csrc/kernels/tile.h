// The register tile behind every matmul: up to kTileRows rows by kColumns columns of exact int32 sums.
#pragma once

#include "kernels/elementwise.h"

namespace foveal::FOVEAL_ISA {

#ifdef FOVEAL_WINOGRAD
constexpr bool kWinograd = true;
#else
constexpr bool kWinograd = false;
#endif

// Winograd's tile takes some registers from the sums.
constexpr int kTileRows = kWinograd ? kMostTileRows * 2 / 3 : kMostTileRows;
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
[[gnu::always_inline]] inline void prefetch_ahead(const void* reading) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(reading) + kAheadBytes;
#pragma GCC unroll 16
  for (int offset = 0; offset < Bytes; offset += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset));
  }
}

// While a block's tiles read the same weights one after another, they ask for those that come next, a share
// at a time. Left to the first tile alone, memory would stand idle during the others.
class Prefetcher {
 public:
  // The next weights may lie in two places.
  Prefetcher(const void* first, int first_bytes, const void* second = nullptr, int second_bytes = 0)
      : next_{reinterpret_cast<uintptr_t>(first), reinterpret_cast<uintptr_t>(second)},
        lines_{first_bytes / 64, second_bytes / 64} {}

  Prefetcher in_shares(int shares) const {
    Prefetcher divided = *this;
    for (int& lines : divided.lines_) lines = (lines + shares - 1) / shares;
    return divided;
  }

  [[gnu::always_inline]] void ask_for(int share) const {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const uintptr_t first = next_[i] + share * lines_[i] * 64;
      for (int line = 0; line < lines_[i]; ++line)
        __builtin_prefetch(reinterpret_cast<const void*>(first + line * 64));
    }
  }

 private:
  uintptr_t next_[2];
  int lines_[2];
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

template <int Height, auto AddProducts, class Right, class Finish>
[[gnu::always_inline]] inline void multiply_rows(const int16_t* left, int chunks, const Right& right,
                                                 const Finish& given, const int32_t* starts) {
  // A low tile would wait for each multiply before the next, so its pairs take turns at several sums.
  constexpr int kTurns = Height == 1 ? 4 : Height == 2 ? 2 : 1;
  Ints low[kTurns * Height] = {}, high[kTurns * Height] = {};
#pragma GCC unroll 16
  for (int row = 0; row < Height; ++row) low[row] = high[row] = Ints{} + (starts ? starts[row] : 0);
  for (int chunk = 0; chunk < chunks; ++chunk, left += kTileChunk) {
    const auto strips = right(chunk);
#pragma GCC unroll 8
    for (int pair = 0; pair < kChunk / 2; ++pair) {
      const auto [right_low, right_high] = strips[pair];
#pragma GCC unroll 16
      for (int row = 0; row < Height; ++row) {
        const Ints inputs = splat_pair(left + row * kChunk + 2 * pair);
        AddProducts(low[pair % kTurns * Height + row], inputs, right_low);
        AddProducts(high[pair % kTurns * Height + row], inputs, right_high);
      }
    }
  }
#pragma GCC unroll 4
  for (int i = Height; i < kTurns * Height; ++i) {
    low[i % Height] = (Ints)((Wrapping)low[i % Height] + (Wrapping)low[i]);
    high[i % Height] = (Ints)((Wrapping)high[i % Height] + (Wrapping)high[i]);
  }
  const Finish finish = given;  // which its stores cannot alias
#pragma GCC unroll 16
  for (int row = 0; row < Height; ++row) finish(row, to_floats(low[row]), to_floats(high[row]));
}

// A tile that has a function to itself keeps its sums in registers, whatever its caller holds. By value, the
// arguments would be copied in wider pieces than they were just stored in, which stalls.
template <int Height, auto AddProducts, class Right, class Finish>
[[gnu::noinline]] void call_rows(const int16_t* left, int chunks, const Right& right, const Finish& finish,
                                 const int32_t* starts) {
  multiply_rows<Height, AddProducts>(left, chunks, right, finish, starts);
}

// Calls finish(row, low columns, high columns) with the sums of each row, which begin at its start, if any.
template <int Height = kTileRows, auto AddProducts = add_pair_products, class Right, class Finish>
inline void multiply_tile(int rows, const int16_t* left, int chunks, const Right& right, const Finish& finish,
                          const int32_t* starts = nullptr) {
  if constexpr (Height > 1) {
    if (rows < Height)
      return multiply_tile<Height - 1, AddProducts>(rows, left, chunks, right, finish, starts);
  }
  call_rows<Height, AddProducts>(left, chunks, right, finish, starts);
}

}  // namespace foveal::FOVEAL_ISA
