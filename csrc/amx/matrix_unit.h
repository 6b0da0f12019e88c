// Products of bytes on AMX. Its sums are those of AVX-512's tile, which takes over where rows are few.
#pragma once

#include <instructions.h>

#include "kernels/byte_tile.h"

namespace foveal::avx512 {
namespace {

// Holds the tile registers while it lives: 0 to 3 for sums, 4 and 5 for inputs, and 6 and 7 for weights.
class MatrixUnit {
 public:
  static constexpr int kMinRows = 8;

  MatrixUnit() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } config;
    ldtilecfg(&config);
  }
  MatrixUnit(const MatrixUnit&) = delete;
  ~MatrixUnit() { tilerelease(); }  // or the system would save 8 kB at every switch of threads

  void operator()(const ByteProduct& product) const {
    for (int first = 0; first < product.left.rows; first += 2 * kRows) {
      multiply(product.from(first), std::min(2 * kRows, product.left.rows - first), first == 0);
    }
  }

 private:
  static constexpr int kRows = 16;
  static_assert(kByteRowsRead % kRows == 0 && kLanes == 16 && kSpan == 64);

  // It reads whole tiles, and drops the sums of the rows that it was not asked for.
  static void multiply(const ByteProduct product, int rows, bool streamed) {
    tilezero<0>(), tilezero<1>(), tilezero<2>(), tilezero<3>();
    for (int span = 0; span < product.spans; ++span) {
      const int8_t* left = product.left.values + span * product.left.rows * kSpan;
      const int8_t* right = product.right + span * kSpanBytes;
      if (streamed) prefetch_ahead<kSpanBytes>(right);
      tileloadd<4>(left, kSpan);
      tileloadd<6>(right, 4 * kColumns);
      tdpbsud<0, 4, 6>();
      tileloadd<7>(right + 4 * kLanes, 4 * kColumns);
      tdpbsud<1, 4, 7>();
      if (rows <= kRows) continue;
      tileloadd<5>(left + kRows * kSpan, kSpan);
      tdpbsud<2, 5, 6>();
      tdpbsud<3, 5, 7>();
    }
    Ints sums[2 * kRows][2];
    tilestored<0>(&sums[0][0], sizeof sums[0]);
    tilestored<1>(&sums[0][1], sizeof sums[0]);
    if (rows > kRows) {
      tilestored<2>(&sums[kRows][0], sizeof sums[0]);
      tilestored<3>(&sums[kRows][1], sizeof sums[0]);
    }
    for (int row = 0; row < rows; ++row) {
      product.add(row, sums[row][0] + product.left.starts[row], sums[row][1] + product.left.starts[row]);
    }
  }
};

}  // namespace
}  // namespace foveal::avx512
