// Matmuls of 8 by 8 bits: rounding both operands after a rotation, and multiplying them.
#include "kernels/byte_attention.h"
#include "kernels/byte_tile.h"
#include "kernels/quantize.h"
#include "kernels/rotate.h"
#ifdef FOVEAL_AMX
#include "matrix_unit.h"
#endif

namespace foveal::FOVEAL_ISA {
namespace {

struct Limits {
  float element, short_norm;
};

// A 16-bit sum takes 32 products. Rounding lengthens 32 elements by at most 2.83, so by Cauchy-Schwarz it
// stays within 215.83 * 150.83 < 2^15. With an offset of 64, two neighbouring products cannot saturate
// either.
constexpr Limits kInputLimits{127, 213}, kWeightLimits{kShortSums ? 64 : 127, 148};

// Which of a lane's two 16-bit sums takes a vector: `round_group` makes four vectors the bytes of one.
constexpr int half_of(int vector) { return vector % 4 / 2; }

struct RoundedGroup {
  float scale;    // 0 for zeros, and NaN if an element is not finite
  int32_t start;  // of a row's sums, which cancels what the weights' offset adds to them
};

// Calls take(index, quads) for each vector of quads. Both operands get this order of inputs, so any will do.
template <class Take>
RoundedGroup round_group(const Floats* x, int vectors, Limits limits, Take take) {
  const float peak = peak_of(x, vectors);
  const bool usable = peak > kTiny && std::isfinite(peak);
  float multiplier = usable ? limits.element / peak : 0.f;
  if (kShortSums && usable) {
    Floats squares[2] = {};
    for (int i = 0; i < kSpanVectors; ++i) squares[half_of(i)] += (x[i] * multiplier) * (x[i] * multiplier);
    const float norm = std::sqrt(std::max(sum_lanes(squares[0]), sum_lanes(squares[1])));
    multiplier *= std::min(1.f, limits.short_norm / norm);
  }
  Ints totals[2] = {};
#pragma GCC unroll 4
  for (int first = 0; first < vectors; first += 4) {
    Ints quads{};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Ints rounded = usable ? to_ints(x[first + i] * multiplier) : Ints{};
      totals[kShortSums ? half_of(i) : 0] += rounded;
      quads |= (rounded & 0xff) << 8 * i;
    }
    take(first / 4, quads);
  }
  const auto start = [&](int half) { return -kWeightOffset * int(sum_lanes(to_floats(totals[half]))); };
  return {usable ? 1.f / multiplier : peak * 0.f,
          kShortSums ? (start(0) & 0xffff) | start(1) << 16 : start(0)};
}

// Calls visit(first input, vectors, their count) for each group of a row, rotated.
template <class Visit>
[[gnu::flatten]] void for_rotated_groups(const Packed& weight, const float* x, Visit visit) {
  const auto take = [&](int64_t start, int count) {
    const int padded = round_up(count, kSpan);
    Floats rotated[kGroup / kLanes];
    rotate(x + start, count, rotated);
    for (int first = 0; first < padded; first += kByteGroup) {
      visit(start + first, rotated + first / kLanes, std::min(kByteGroup, padded - first) / kLanes);
    }
  };
  // With a constant size, a whole group stays in registers.
  const int64_t inputs = weight.inputs;
  int64_t start = 0;
  for (; start + kGroup <= inputs; start += kGroup) take(start, kGroup);
  if (start < inputs) take(start, inputs - start);
}

void round_row(const Packed& weight, const float* x, const ByteRows& out, int row) {
  for_rotated_groups(weight, x, [&](int64_t first, const Floats* group, int vectors) {
    const RoundedGroup rounded = round_group(group, vectors, kInputLimits, [&](int index, Ints quads) {
      const int64_t input = first + index * 4 * kLanes;
      store(out.values + (input / kSpan * out.rows + row) * kSpan + input % kSpan, quads);
    });
    out.scales[first / kByteGroup * out.rows + row] = rounded.scale;
    out.starts[first / kByteGroup * out.rows + row] = rounded.start;
  });
}

void pack_row(const Packed& weight, const float* x, int64_t output) {
  const int64_t panel = output / kColumns, column = output % kColumns;
  for_rotated_groups(weight, x, [&](int64_t first, const Floats* group, int vectors) {
    int8_t* out = weight.panel_bytes(panel) + first * kColumns + 4 * column;
    const RoundedGroup rounded = round_group(group, vectors, kWeightLimits, [&](int index, Ints quads) {
      const Ints stored = (Ints)((Bytes)quads + uint8_t{kWeightOffset});
      for (int i = 0; i < kLanes; ++i) store(out + (index * kLanes + i) * 4 * kColumns, int32_t{stored[i]});
    });
    weight.panel_scales(panel)[first / kByteGroup * kColumns + column] =
        rounded.scale / rotated_block(weight.group_size(first / kGroup));
  });
}

void add_panel(const Packed& weight, int64_t panel, const ByteRows& left, float* sums,
               const Epilogue& epilogue) {
  const auto product_from = [&](int64_t first) {
    const int64_t group = first / kByteGroup, at = group * left.rows;
    return ByteProduct{{left.values + first * left.rows, left.scales + at, left.starts + at, left.rows},
                       weight.panel_bytes(panel) + first * kColumns,
                       int(std::min<int64_t>(kGroup, weight.padded_inputs() - first) / kSpan),
                       weight.panel_scales(panel) + group * kColumns,
                       sums};
  };
#ifdef FOVEAL_AMX
  if (left.rows >= MatrixUnit::kMinRows) {
    const MatrixUnit unit;
    for (int64_t first = 0; first < weight.padded_inputs(); first += kGroup) unit(product_from(first));
    return epilogue({0, left.rows});
  }
#endif
  const int tiles = ceil_div(left.rows, kMostTileRows);
  for (int64_t first = 0; first < weight.padded_inputs(); first += kGroup) {
    const ByteProduct product = product_from(first);
    prefetch(product.column_scales + 2 * kColumns, kColumns);
    const Prefetcher next_group =
        Prefetcher(product.right + product.spans * kSpanBytes, kGroup * kColumns).in_shares(tiles);
    for (int row = 0; row < left.rows; row += kMostTileRows) {
      if (tiles > 1) next_group.ask_for(row / kMostTileRows);
      multiply_quad_tile(left.rows - row, product.from(row), tiles == 1);
      if (first + kGroup >= weight.padded_inputs()) epilogue({row, std::min(left.rows, row + kMostTileRows)});
    }
  }
}

}  // namespace
}  // namespace foveal::FOVEAL_ISA

namespace foveal::FOVEAL_TILE {

extern constinit const ByteKernels kByteKernels = {
    .group = FOVEAL_ISA::kByteGroup,
    .weight_offset = FOVEAL_ISA::kWeightOffset,
    .pack_row = FOVEAL_ISA::pack_row,
    .round_row = FOVEAL_ISA::round_row,
    .add_panel = FOVEAL_ISA::add_panel,
    .attention = FOVEAL_ISA::byte_attention(),
};

}  // namespace foveal::FOVEAL_TILE
