#include "self_check.h"

#include <random>
#include <vector>

namespace foveal {

bool multiplies_bytes_rightly(const InstructionSet& kernels) {
  constexpr int kInputs = kGroup + kSpan, kRows = 3 * kByteRowsRead;
  const ByteKernels& bytes = *kernels.bytes;
  const int columns = kernels.columns, groups = ceil_div(kInputs, bytes.group);

  // A row of noise fills the bytes' range. A single spike rotates into equal magnitudes, whose sums are the
  // largest.
  std::minstd_rand random;
  std::vector<float> table(kRows * kInputs);
  for (int i = 0; i < kRows * kInputs; ++i) {
    const int row = i / kInputs;
    table[i] = row % 3 ? float(random() % 255) - 127 : i % kInputs % kGroup ? 0 : row % 2 - 0.5f;
  }

  std::vector<int16_t> values(kInputs * columns / 2);
  std::vector<float> column_scales(groups * columns);
  const Packed weight{values.data(), column_scales.data(), nullptr, columns, kInputs, columns, 8, &bytes};
  for (int column = 0; column < columns; ++column) bytes.pack_row(weight, &table[column * kInputs], column);
  // With scales of 1, floats hold these sums exactly.
  std::ranges::fill(column_scales, 1.f);

  std::vector<int8_t> left_values(kRows * kInputs);
  std::vector<float> row_scales(groups * kRows);
  std::vector<int32_t> starts(groups * kRows), expected;
  for (int rows = 1; rows <= kRows; ++rows) {
    const ByteRows left{left_values.data(), row_scales.data(), starts.data(), rows};
    for (int row = 0; row < rows; ++row) bytes.round_row(weight, &table[row * kInputs], left, row);
    std::ranges::fill(row_scales, 1.f);
    for (int column = 0; column < columns; ++column) {
      int32_t& sum = expected.emplace_back();
      for (int i = 0; i < kInputs; ++i) {
        const int8_t w = weight.panel_bytes(0)[(i / 4 * columns + column) * 4 + i % 4] - bytes.weight_offset;
        sum += w * left.values[(i / kSpan * rows + rows - 1) * kSpan + i % kSpan];
      }
    }
    std::vector<float> sums(rows * columns);
    bytes.add_panel(weight, 0, left, sums.data(), Epilogue());
    if (!std::ranges::equal(sums, expected)) return false;
  }
  return true;
}

}  // namespace foveal
