// The tile on operands that lie in L1: the peak against which benchmarks measure the kernels.
#include "kernels/table.h"
#include "kernels/winograd.h"

namespace foveal::FOVEAL_ISA {

int64_t multiply_in_cache(int64_t rounds) {
  constexpr int kInner = 2 * kGroup;
  alignas(64) int16_t left[kTileRows * kInner], right[kColumns * kInner];
  std::fill(std::begin(left), std::end(left), 1);
  std::fill(std::begin(right), std::end(right), 1);
  const int32_t starts[kColumns] = {};
  Floats sums[2 * kTileRows];
  for (int64_t round = 0; round < rounds; ++round) {
    multiply_tile(kTileRows, left, kInner / kChunk, Panel{right}, {starts, starts},
                  [&](int row, Floats low, Floats high) {
                    sums[2 * row] = low;
                    sums[2 * row + 1] = high;
                  });
    asm volatile("" : : "r"(sums), "r"(left) : "memory");  // or the rounds could be merged
  }
  return rounds * 2 * kTileRows * kColumns * kInner;
}

}  // namespace foveal::FOVEAL_ISA
