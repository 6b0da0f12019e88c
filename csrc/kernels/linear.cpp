// The matmul with all that is fused around it.
#include "kernels/quantize.h"
#include "kernels/table.h"
#include "kernels/widen.h"

namespace foveal::FOVEAL_ISA {
namespace {

// From this many rows, and threads to a block, rounding each row once is worth one more wait.
constexpr int kMinSharedRows = 16, kMinSharers = 4;

// A block's rows as a left operand.
struct Rounded {
  int16_t* values;  // [tiles, chunks, kTileRows, kChunk]
  float* scales;    // [groups, kBlockRows]
  int64_t padded_width;

  Rounded(Carver& memory, int64_t width)
      : values(memory.take<int16_t>(kBlockRows * round_up(width, kChunk))),
        scales(memory.take<float>(kBlockRows * ceil_div(width, kGroup))),
        padded_width(round_up(width, kChunk)) {}

  int16_t* at(int row, int64_t group) const {
    const int in_tile = row % kTileRows;
    return values + (row - in_tile) * padded_width + group * kGroup * kTileRows + in_tile * kChunk;
  }

  void set_group(int row, int64_t group, const float* x, int count) const {
    scales[group * kBlockRows + row] = quantize(x, count, at(row, group), kTileChunk);
  }
};

static_assert(kBlockRows % kByteRowsRead == 0);

// A block's rows, in each form that its matrices take.
struct Inputs {
  Rounded shorts;
  ByteRows bytes{};

  Inputs(Carver& memory, const Packed& weight) : shorts(memory, weight.inputs) {
    if (!weight.rotated) return;
    bytes.values = memory.take<int8_t>(kBlockRows * weight.padded_inputs());
    bytes.scales = memory.take<float>(kBlockRows * weight.scales_a_column());
    bytes.starts = memory.take<int32_t>(kBlockRows * weight.scales_a_column());
  }

  ByteRows bytes_of(int rows) const { return {bytes.values, bytes.scales, bytes.starts, rows}; }
};

struct Scratch {
  Inputs inputs;
  Rounded shrunk, up_shrunk;  // the inputs after an adapter's first matrix
  float* normalized;          // [inputs]
  float *sums, *up_sums;      // [kBlockRows, kColumns]
  float* shrunk_group;        // [kBlockRows, kGroup]
  size_t bytes;

  Scratch(Carver&& memory, const Packed& weight)
      : inputs(memory, weight),
        shrunk(memory, kMaxRank),
        up_shrunk(memory, kMaxRank),
        normalized(memory.take<float>(weight.inputs)),
        sums(memory.take<float>(kBlockRows * kColumns)),
        up_sums(memory.take<float>(kBlockRows * kColumns)),
        shrunk_group(memory.take<float>(kBlockRows * kGroup)),
        bytes(memory.used()) {}
};

struct Block {
  int64_t first;
  int rows;
};

void quantize_row(const LinearOp& op, bool adapted, Block block, int row, float* normalized,
                  const Inputs& inputs) {
  const Packed& weight = op.weight;
  const float* x = op.input[block.first + row];
  if (op.norm.weight) {
    normalize(op.norm, x, weight.inputs, normalized);
    x = normalized;
  }
  if (weight.rotated) weight.rotated->round_row(weight, x, inputs.bytes_of(block.rows), row);
  if (weight.rotated && !adapted) return;  // an adapter keeps 16 bits
  for (int64_t group = 0; group < weight.groups(); ++group) {
    inputs.shorts.set_group(row, group, x + group * kGroup, weight.group_size(group));
  }
}

// A panel that is read from memory.
struct StreamedPanel {
  Panel panel;
  Prefetcher prefetcher;
  Strips operator()(int chunk) const {
    const Strips strips = panel(chunk);
    prefetcher(strips.low);
    return strips;
  }
};

// Widening in registers takes some from the sums.
constexpr int kNarrowTileRows = kTileRows * 2 / 3;

template <int Bits, class Narrow = NarrowPanel<Bits>>
void add_groups(const Packed& weight, int64_t panel, const Rounded& left, Pass pass, Rows<float> sums) {
  alignas(64) int16_t widened[Bits < 16 ? kGroup * kColumns : 1];
  const Prefetcher prefetcher(pass, kGroup * kColumns * 2, weight.panel_words() * 2);
  for (int64_t group = 0; group < weight.groups(); ++group) {
    const int chunks = ceil_div(weight.group_size(group), kChunk);
    for (int first = pass.begin; first < pass.end; first = round_up(first + 1, kTileRows)) {
      const int rows = std::min<int>(pass.end, round_up(first + 1, kTileRows)) - first;
      const int16_t* inputs = left.at(first, group);
      const AddScaled add{left.scales + group * kBlockRows + first,
                          weight.panel_scales(panel) + group * kColumns,
                          {sums[first], sums.stride}};
      if constexpr (Bits == 16) {
        const Panel right{weight.panel_values(panel) + group * kGroup * kColumns};
        multiply_tile(rows, inputs, chunks, StreamedPanel{right, prefetcher.of_tile(first)}, add);
      } else if (const Narrow narrow(weight, panel, group);
                 first == pass.begin && first + rows == pass.end && rows <= kNarrowTileRows) {
        multiply_tile<kNarrowTileRows>(rows, inputs, chunks, narrow, add);
      } else {
        if (first == pass.begin) widen(narrow, chunks, widened);  // the other tiles find it in L1
        multiply_tile(rows, inputs, chunks, Panel{widened}, add);
      }
    }
  }
}

template <int Bits>
auto coded_adder(const Packed& weight) {
  return weight.has_offsets() ? add_groups<Bits, CodedPanel<Bits, true>>
                              : add_groups<Bits, CodedPanel<Bits, false>>;
}

auto adder(const Packed& weight) {
  const int bits = weight.bits;
  if (!weight.code_run) return bits == 4 ? add_groups<4> : bits == 8 ? add_groups<8> : add_groups<16>;
  return (bits == 4 ? coded_adder<4> : bits == 6 ? coded_adder<6> : coded_adder<8>)(weight);
}

// Adds the products of some rows with one panel to `sums`.
void add_panel(const Packed& weight, int64_t panel, const Rounded& left, Pass pass, Rows<float> sums) {
  const Packed* part = weight.parts ? weight.parts : &weight;
  for (; panel >= part->panels(); ++part) panel -= part->panels();
  adder (*part)(*part, panel, left, pass, sums);
}

// A pass's stores miss the cache, and few enough of them drain while the next pass multiplies. Short passes
// read the panel again from L2, though, and would widen a narrow one again.
int pass_rows(const Packed& weight, int block_rows) {
  constexpr int kPassRows = 12, kMostPanelBytes = 128 << 10;
  static_assert(kPassRows % kTileRows == 0);
  const bool rereads_cheaply = weight.rotated ? weight.rotated->takes_passes : weight.bits == 16;
  return rereads_cheaply && block_rows > 3 * kPassRows && weight.panel_words() * 2 <= kMostPanelBytes
             ? kPassRows
             : block_rows;
}

// Calls visit(update, rows) for each run of a pass's rows whose adapter updates `site`.
template <class Visit>
void for_updates(std::span<const AdapterRun> runs, int64_t site, Block block, Pass pass, Visit visit) {
  for (const AdapterRun& run : runs) {
    const int64_t begin = std::max<int64_t>(run.first - block.first, pass.begin);
    const int64_t end = std::min<int64_t>(run.first + run.count - block.first, pass.end);
    if (begin < end && run.at(site)) visit(*run.at(site), Pass{int(begin), int(end), block.rows});
  }
}

void shrink_block(std::span<const AdapterRun> runs, int64_t site, Block block, const Scratch& scratch,
                  const Rounded& shrunk) {
  for_updates(runs, site, block, {0, block.rows, block.rows}, [&](const LowRank& update, Pass own) {
    const Rows<float> sums{scratch.shrunk_group, kGroup};
    for (int64_t group = 0; group < update.expand.groups(); ++group) {
      const int count = update.expand.group_size(group);
      for (int row = own.begin; row < own.end; ++row) std::fill_n(sums[row], round_up(count, kColumns), 0.f);
      for (int column = 0; column < count; column += kColumns) {
        const int64_t panel = (group * kGroup + column) / kColumns;
        add_panel(update.shrink, panel, scratch.inputs.shorts, own, {sums.data + column, kGroup});
      }
      for (int row = own.begin; row < own.end; ++row) shrunk.set_group(row, group, sums[row], count);
    }
  });
}

template <Activation Kind>
void finish_rows(const LinearOp& op, int64_t panel, Block block, Pass pass, const Scratch& scratch) {
  // Copies, which the stores cannot alias.
  const int64_t first = panel * kColumns, columns = std::min<int64_t>(kColumns, op.weight.outputs - first);
  const Rows<const float> residual = op.residual;
  const Rows<float> output = op.output;
  const float *sums = scratch.sums, *up_sums = op.up.values ? scratch.up_sums : nullptr;
  Floats biases[2] = {}, up_biases[2] = {};
  for (int i = 0; i < columns; i += kLanes) {
    if (op.bias) biases[i / kLanes] = load_some(op.bias + first + i, columns - i);
    if (op.up_bias) up_biases[i / kLanes] = load_some(op.up_bias + first + i, columns - i);
  }
  for (int row = pass.begin; row < pass.end; ++row) {
#pragma GCC unroll 2
    for (int i = 0; i < kColumns; i += kLanes) {
      if (i >= columns) break;
      Floats y = activate(Kind, load(sums + row * kColumns + i) + biases[i / kLanes]);
      if (up_sums) y *= load(up_sums + row * kColumns + i) + up_biases[i / kLanes];
      if (residual) y += load_some(residual[block.first + row] + first + i, columns - i);
      store_some(output[block.first + row] + first + i, y, columns - i);
    }
  }
}

constexpr decltype(&finish_rows<Activation::kNone>) kFinishers[] = {
    // in the order of Activation
    finish_rows<Activation::kNone>, finish_rows<Activation::kSilu>, finish_rows<Activation::kGelu>,
    finish_rows<Activation::kGeluTanh>, finish_rows<Activation::kQuickGelu>};

void run_pass(const LinearOp& op, std::span<const AdapterRun> adapters, int64_t panel, Block block, Pass pass,
              const Scratch& scratch) {
  const int64_t first = panel * kColumns, columns = std::min<int64_t>(kColumns, op.weight.outputs - first);
  for (int64_t row = block.first + pass.begin; row < block.first + pass.end; ++row) {
    prefetch(op.output[row] + first, columns);
    if (op.residual) prefetch(op.residual[row] + first, columns);
  }
  const auto multiply = [&](const Packed& weight, int64_t site, const Rounded& shrunk, float* sums) {
    std::fill(sums + pass.begin * kColumns, sums + pass.end * kColumns, 0.f);
    if (weight.rotated) {
      weight.rotated->add_panel(weight, panel, scratch.inputs.bytes_of(block.rows), pass, sums);
    } else {
      add_panel(weight, panel, scratch.inputs.shorts, pass, {sums, kColumns});
    }
    for_updates(adapters, site, block, pass, [&](const LowRank& update, Pass own) {
      add_panel(update.expand, panel, shrunk, own, {sums, kColumns});
      for (int row = own.begin; update.scale && row < own.end; ++row) {
        for (int i = 0; i < columns; ++i) sums[row * kColumns + i] *= update.scale[first + i];
      }
    });
  };
  multiply(op.weight, op.site, scratch.shrunk, scratch.sums);
  if (op.up.values) multiply(op.up, op.up_site, scratch.up_shrunk, scratch.up_sums);
  kFinishers[static_cast<int>(op.activation)](op, panel, block, pass, scratch);
}

void run_panel(const LinearOp& op, std::span<const AdapterRun> adapters, int64_t panel, Block block,
               const Scratch& scratch) {
  const int height = pass_rows(op.weight, block.rows);
  for (int begin = 0; begin < block.rows; begin += height) {
    run_pass(op, adapters, panel, block, {begin, std::min(begin + height, block.rows), block.rows}, scratch);
  }
}

}  // namespace

ScratchSize linear_scratch(const LinearOp& op) { return {.each = Scratch(Carver(), op.weight).bytes}; }

void linear(const LinearOp& op, int64_t rows, std::span<const AdapterRun> adapters, Member& member) {
  Scratch scratch(Carver(member.scratch()), op.weight);
  const int64_t blocks = ceil_div(rows, kBlockRows), panels = op.weight.panels();
  const int64_t tiles = ceil_div(rows, kTileRows);
  const auto block_at = [&](int64_t index) {
    const int64_t first = tiles * index / blocks * kTileRows;  // even blocks, of whole tiles
    return Block{first, static_cast<int>(std::min(rows, tiles * (index + 1) / blocks * kTileRows) - first)};
  };
  // A thread rounds the rows that it needs itself, which is cheaper than waiting for the others, unless
  // many need the same block. Then they round it together, into the scratch of the member of its number.
  const bool together = rows >= kMinSharedRows && member.team_size() >= kMinSharers * blocks;
  const auto shared_inputs = [&](int64_t index) {
    return Scratch(Carver(member.scratch_of(index)), op.weight).inputs;
  };
  if (together) {
    const int64_t tallest = std::min<int64_t>(rows, kBlockRows);
    member.share(blocks * tallest, [&](int64_t task) {
      const int64_t index = task / tallest, row = task % tallest;
      if (row < block_at(index).rows)
        quantize_row(op, !adapters.empty(), block_at(index), row, scratch.normalized, shared_inputs(index));
    });
  }
  int64_t held = -1;
  member.share(blocks * panels, [&](int64_t task) {
    const int64_t index = task / panels, panel = task % panels;
    const Block block = block_at(index);
    if (index != held) {
      held = index;
      if (together) {
        scratch.inputs = shared_inputs(index);
      } else {
        for (int row = 0; row < block.rows; ++row)
          quantize_row(op, !adapters.empty(), block, row, scratch.normalized, scratch.inputs);
      }
      shrink_block(adapters, op.site, block, scratch, scratch.shrunk);
      shrink_block(adapters, op.up_site, block, scratch, scratch.up_shrunk);
    }
    run_panel(op, adapters, panel, block, scratch);
  });
}

void grouped_linear(const LinearOp& shape, std::span<const RowGroup> groups, Member& member) {
  LinearOp op = shape;
  const Scratch scratch(Carver(member.scratch()), op.weight);
  const int64_t panels = op.weight.panels();
  int64_t held = -1;
  member.share(groups.size() * panels, [&](int64_t task) {
    const RowGroup& group = groups[task / panels];
    const Block block{group.first, group.rows};
    if (task / panels != held) {
      held = task / panels;
      op.weight = *group.weight;
      if (group.up) op.up = *group.up;
      for (int row = 0; row < block.rows; ++row)
        quantize_row(op, false, block, row, scratch.normalized, scratch.inputs);
    }
    run_panel(op, {}, task % panels, block, scratch);
  });
}

}  // namespace foveal::FOVEAL_ISA
