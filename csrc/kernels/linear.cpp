// Weight packing, norms, and the matmul with all that is fused around it.
#include "kernels/quantize.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

// Rows that are rounded together and then meet every panel. Their int16 copy should stay in L2.
constexpr int kBlockRows = 96;

struct Scratch {
  float* normalized;      // [inputs]
  int16_t* values;        // [tiles, chunks, kTileRows, kChunk]
  float* scales;          // [groups, kBlockRows]
  float *sums, *up_sums;  // [kBlockRows, kColumns]

  Scratch(Carver&& memory, const Packed& weight)
      : normalized(memory.take<float>(weight.inputs)),
        values(memory.take<int16_t>(kBlockRows * weight.padded_inputs())),
        scales(memory.take<float>(kBlockRows * weight.groups())),
        sums(memory.take<float>(kBlockRows * kColumns)),
        up_sums(memory.take<float>(kBlockRows * kColumns)),
        bytes(memory.used()) {}
  size_t bytes;
};

int group_size(const Packed& weight, int64_t group) {
  return static_cast<int>(std::min<int64_t>(kGroup, weight.inputs - group * kGroup));
}

void quantize_block(const LinearOp& op, int64_t first_row, int rows, const Scratch& scratch) {
  const Packed& weight = op.weight;
  for (int row = 0; row < rows; ++row) {
    const float* x = op.input[first_row + row];
    if (op.norm.weight) {
      normalize(op.norm, x, weight.inputs, scratch.normalized);
      x = scratch.normalized;
    }
    const int in_tile = row % kTileRows;
    int16_t* out = scratch.values + (row - in_tile) * weight.padded_inputs() + in_tile * kChunk;
    for (int64_t group = 0; group < weight.groups(); ++group) {
      scratch.scales[group * kBlockRows + row] = quantize(x + group * kGroup, group_size(weight, group),
                                                          out + group * kGroup * kTileRows, kTileChunk);
    }
  }
}

// A panel that asks for the weights some way ahead of those being read.
struct StreamedPanel {
  static constexpr int kAheadBytes = 4096;
  Panel panel;
  Strips operator()(int chunk) const {
    const Strips strips = panel(chunk);
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(strips.low) + kAheadBytes;
#pragma GCC unroll 16
    for (int offset = 0; offset < kChunk * kColumns * 2; offset += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset));
    }
    return strips;
  }
};

void multiply_panel(const Packed& weight, int64_t panel, int rows, const Scratch& scratch, float* sums) {
  std::fill_n(sums, rows * kColumns, 0.f);
  for (int64_t group = 0; group < weight.groups(); ++group) {
    const Panel right{weight.panel_values(panel) + group * kGroup * kColumns};
    const float* column_scales = weight.panel_scales(panel) + group * kColumns;
    const int chunks = ceil_div(group_size(weight, group), kChunk);
    for (int first = 0; first < rows; first += kTileRows) {
      const int16_t* left = scratch.values + first * weight.padded_inputs() + group * kGroup * kTileRows;
      const float* row_scales = scratch.scales + group * kBlockRows + first;
      float* tile_sums = sums + first * kColumns;
      const auto add = [=](int row, Floats low, Floats high) {
        float* out = tile_sums + row * kColumns;
        const Floats scale = splat(row_scales[row]);
        store(out, fma(low * load(column_scales), scale, load(out)));
        store(out + kLanes, fma(high * load(column_scales + kLanes), scale, load(out + kLanes)));
      };
      // Only the first tile waits for memory: the rest find this group's weights in L1.
      if (first == 0) {
        multiply_tile(rows, left, chunks, StreamedPanel{right}, add);
      } else {
        multiply_tile(rows - first, left, chunks, right, add);
      }
    }
  }
}

void finish_panel(const LinearOp& op, int64_t panel, int64_t first_row, int rows, const Scratch& scratch) {
  const int64_t first_column = panel * kColumns;
  const int64_t columns = std::min<int64_t>(kColumns, op.weight.outputs - first_column);
  for (int row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      const int64_t column = first_column + i, left = columns - i;
      Floats y = load(scratch.sums + row * kColumns + i);
      if (op.bias) y += load_some(op.bias + column, left);
      y = activate(op.activation, y);
      if (op.up.values) {
        const Floats up = load(scratch.up_sums + row * kColumns + i);
        y *= op.up_bias ? up + load_some(op.up_bias + column, left) : up;
      }
      if (op.residual) y += load_some(op.residual[first_row + row] + column, left);
      store_some(op.output[first_row + row] + column, y, left);
    }
  }
}

}  // namespace

void pack(const Packed& weight, Rows<const float> source, int64_t first, int64_t count, Member& member) {
  member.share(ceil_div(count, kColumns), [&](int64_t task) {
    for (int64_t row = task * kColumns; row < std::min(count, (task + 1) * kColumns); ++row) {
      const int64_t panel = (first + row) / kColumns, column = (first + row) % kColumns;
      for (int64_t group = 0; group < weight.groups(); ++group) {
        int16_t* out = weight.panel_values(panel) + group * kGroup * kColumns + 2 * column;
        weight.panel_scales(panel)[group * kColumns + column] =
            quantize_column(source[row] + group * kGroup, group_size(weight, group), out, kColumns);
      }
    }
  });
}

void norm(const NormOp& op, int64_t rows, Member& member) {
  member.share(rows, [&](int64_t row) { normalize(op.norm, op.input[row], op.width, op.output[row]); });
}

ScratchSize linear_scratch(const LinearOp& op) { return {.each = Scratch(Carver(), op.weight).bytes}; }

void linear(const LinearOp& op, int64_t rows, Member& member) {
  const Scratch scratch(Carver(member.scratch()), op.weight);
  const int64_t blocks = ceil_div(rows, kBlockRows), panels = op.weight.panels();
  const int64_t tiles = ceil_div(rows, kTileRows);
  int64_t block_held = -1;
  member.share(blocks * panels, [&](int64_t task) {
    const int64_t block = task / panels, panel = task % panels;
    const int64_t first_row = tiles * block / blocks * kTileRows;  // even blocks, of whole tiles
    const int count = std::min(rows, tiles * (block + 1) / blocks * kTileRows) - first_row;
    // A thread rounds the rows that it needs itself, which is cheaper than waiting for the others.
    if (block != block_held) quantize_block(op, first_row, count, scratch);
    block_held = block;
    multiply_panel(op.weight, panel, count, scratch, scratch.sums);
    if (op.up.values) multiply_panel(op.up, panel, count, scratch, scratch.up_sums);
    finish_panel(op, panel, first_row, count, scratch);
  });
}

}  // namespace foveal::FOVEAL_ISA
