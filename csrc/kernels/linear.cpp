// The matmul with all that is fused around it.
#include "kernels/panel.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

// From this many rows, and threads to a block, rounding each row once is worth one more wait.
constexpr int kMinSharedRows = 16, kMinSharers = 4;

constexpr int kMostPanelsAtOnce = 16;

static_assert(kBlockRows % kByteRowsRead == 0 && kBlockRows / 2 % kTileRows == 0);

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
  float* normalized;          // [kTileRows, inputs]
  float *sums, *up_sums;      // [kBlockRows, kColumns]
  float* shrunk_group;        // [kBlockRows, kGroup]
  size_t bytes;

  Scratch(Carver&& memory, const Packed& weight)
      : inputs(memory, weight),
        shrunk(memory, kMaxRank),
        up_shrunk(memory, kMaxRank),
        normalized(memory.take<float>(kTileRows * weight.inputs)),
        sums(memory.take<float>(kBlockRows * kColumns)),
        up_sums(memory.take<float>(kBlockRows * kColumns)),
        shrunk_group(memory.take<float>(kBlockRows * kGroup)),
        bytes(memory.used()) {}
};

struct Block {
  int64_t first;
  int rows;
};

void round_rows(const LinearOp& op, bool adapted, Block block, RowRange range, float* normalized,
                const Inputs& inputs) {
  const Packed& weight = op.weight;
  for_tiles(range, [&](RowRange tile) {
    const int rows = tile.end - tile.begin;
    Rows<const float> x{op.input[block.first + tile.begin], op.input.stride};
    if (op.norm.weight) {
      for (int row = 0; row < rows; ++row) {
        prefetch(x[row] + 2 * x.stride, weight.inputs);
        normalize(op.norm, x[row], weight.inputs, normalized + row * weight.inputs);
      }
      x = {normalized, weight.inputs};
    }
    for (int row = 0; weight.rotated && row < rows; ++row) {
      weight.rotated->round_row(weight, x[row], inputs.bytes_of(block.rows), tile.begin + row);
    }
    if (weight.rotated && !adapted) return;  // an adapter keeps 16 bits
    for (int64_t group = 0; group < weight.groups(); ++group) {
      inputs.shorts.set_group(tile, group, {x.data + group * kGroup, x.stride}, weight.group_size(group));
    }
  });
}

// Calls visit(update, rows) for each run of a block's rows whose adapter updates `site`.
template <class Visit>
void for_updates(std::span<const AdapterRun> runs, int64_t site, Block block, Visit visit) {
  for (const AdapterRun& run : runs) {
    const int64_t begin = std::max<int64_t>(run.first - block.first, 0);
    const int64_t end = std::min<int64_t>(run.first + run.count - block.first, block.rows);
    if (begin < end && run.at(site)) visit(*run.at(site), RowRange{int(begin), int(end)});
  }
}

void shrink_block(std::span<const AdapterRun> runs, int64_t site, Block block, const Scratch& scratch,
                  const Rounded& shrunk) {
  for_updates(runs, site, block, [&](const LowRank& update, RowRange own) {
    const Rows<float> sums{scratch.shrunk_group, kGroup};
    for (int64_t group = 0; group < update.expand.groups(); ++group) {
      const int count = update.expand.group_size(group);
      for (int row = own.begin; row < own.end; ++row) std::fill_n(sums[row], round_up(count, kColumns), 0.f);
      for (int column = 0; column < count; column += kColumns) {
        const int64_t panel = (group * kGroup + column) / kColumns;
        add_panel(update.shrink, panel, scratch.inputs.shorts, own, {sums.data + column, kGroup});
      }
      for_tiles(own,
                [&](RowRange tile) { shrunk.set_group(tile, group, {sums[tile.begin], kGroup}, count); });
    }
  });
}

template <Activation Kind>
void finish_rows(const LinearOp& op, int64_t panel, Block block, RowRange range, const Scratch& scratch) {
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
  for (int row = range.begin; row < range.end; ++row) {
    if (first + kColumns < op.weight.outputs) {  // the next panel is most likely this thread's too
      prefetch(output[block.first + row] + first + kColumns, kColumns);
      if (residual) prefetch(residual[block.first + row] + first + kColumns, kColumns);
    }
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

struct Finisher : Epilogue {
  const LinearOp& op;
  const int64_t panel;
  const Block block;
  const Scratch& scratch;

  Finisher(const LinearOp& op, int64_t panel, Block block, const Scratch& scratch)
      : op(op), panel(panel), block(block), scratch(scratch) {}

  void operator()(RowRange range) const override {
    kFinishers[static_cast<int>(op.activation)](op, panel, block, range, scratch);
  }
};

void run_panel(const LinearOp& op, std::span<const AdapterRun> adapters, int64_t panel, Block block,
               const Scratch& scratch) {
  const int64_t first = panel * kColumns, columns = std::min<int64_t>(kColumns, op.weight.outputs - first);
  const RowRange all{0, block.rows};
  const auto multiply = [&](const Packed& weight, int64_t site, const Rounded& shrunk, float* sums,
                            const Epilogue& epilogue) {
    std::fill_n(sums, block.rows * kColumns, 0.f);
    if (weight.rotated) {
      weight.rotated->add_panel(weight, panel, scratch.inputs.bytes_of(block.rows), sums, epilogue);
    } else {
      add_panel(weight, panel, scratch.inputs.shorts, all, {sums, kColumns}, epilogue);
    }
    for_updates(adapters, site, block, [&](const LowRank& update, RowRange own) {
      add_panel(update.expand, panel, shrunk, own, {sums, kColumns});
      for (int row = own.begin; update.scale && row < own.end; ++row) {
        for (int i = 0; i < columns; ++i) sums[row * kColumns + i] *= update.scale[first + i];
      }
    });
  };
  const Finisher finish(op, panel, block, scratch);
  const Epilogue wait;
  // Adapters add to the sums after the tiles are done with them.
  const Epilogue& last = adapters.empty() ? finish : wait;
  multiply(op.weight, op.site, scratch.shrunk, scratch.sums, op.up.values ? wait : last);
  if (op.up.values) multiply(op.up, op.up_site, scratch.up_shrunk, scratch.up_sums, last);
  if (!adapters.empty()) finish(all);
}

// Each block reads all the weights again, and widens narrow ones again. Tall blocks halve that, if their
// rounded rows still fit L2, and if each thread has a block to itself.
int block_rows(const Packed& weight, int64_t rows, int threads) {
  constexpr int kMostBytes = 400 << 10;
  const bool fits = kBlockRows * weight.inputs * (weight.rotated ? 1 : 2) <= kMostBytes;
  return fits && rows >= threads * kBlockRows ? kBlockRows : kBlockRows / 2;
}

}  // namespace

ScratchSize linear_scratch(const LinearOp& op) { return {.each = Scratch(Carver(), op.weight).bytes}; }

void linear(const LinearOp& op, int64_t rows, std::span<const AdapterRun> adapters, Member& member) {
  Scratch scratch(Carver(member.scratch()), op.weight);
  const int64_t blocks = ceil_div(rows, block_rows(op.weight, rows, member.team_size())),
                panels = op.weight.panels();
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
    const int64_t tallest = ceil_div(tiles, blocks) * kTileRows;
    member.share(blocks * tallest, [&](int64_t task) {
      const int64_t index = task / tallest, row = task % tallest;
      if (row < block_at(index).rows)
        round_rows(op, !adapters.empty(), block_at(index), {int(row), int(row) + 1}, scratch.normalized,
                   shared_inputs(index));
    });
  }
  int64_t held = -1;
  if (const int64_t task = member.first_task(blocks * panels); task >= 0)
    prefetch_panel(op.weight, task % panels);
  const auto run_task = [&](int64_t task) {
    const int64_t index = task / panels, panel = task % panels;
    const Block block = block_at(index);
    if (index != held) {
      held = index;
      if (together) {
        scratch.inputs = shared_inputs(index);
      } else {
        round_rows(op, !adapters.empty(), block, {0, block.rows}, scratch.normalized, scratch.inputs);
      }
      shrink_block(adapters, op.site, block, scratch, scratch.shrunk);
      shrink_block(adapters, op.up_site, block, scratch, scratch.up_shrunk);
    }
    run_panel(op, adapters, panel, block, scratch);
  };
  member.share(blocks * panels, run_task, kMostPanelsAtOnce);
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
      round_rows(op, false, block, {0, block.rows}, scratch.normalized, scratch.inputs);
    }
    run_panel(op, {}, task % panels, block, scratch);
  });
}

}  // namespace foveal::FOVEAL_ISA
