// A mixture of experts. Rows are sorted by expert, so that an expert's weights are read once for all its
// rows, and not at all if it has none. Each row adds its experts from the best down.
#include "kernels/elementwise.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int64_t kSortedRows = 512;  // at a time, which bounds the scratch memory

// A pair is one row with one of its experts.
struct Pairs {
  int64_t width, inner_width;
  int *experts, *places;  // [rows, chosen]; a place is a row of `outer` and `inner`
  float* weights;         // [rows, chosen]
  int* ends;              // [experts]
  RowGroup *up_groups, *down_groups;
  int64_t* group_count;
  Rows<float> inner, outer;  // `outer` holds the experts' inputs, and then their outputs
  size_t bytes;

  Pairs(Carver&& memory, const ExpertsOp& op)
      : width(op.experts[0].gate.inputs), inner_width(op.experts[0].gate.outputs) {
    const int64_t count = kSortedRows * op.chosen, groups = op.experts.size() + count / kBlockRows;
    experts = memory.take<int>(count), places = memory.take<int>(count), weights = memory.take<float>(count);
    ends = memory.take<int>(op.experts.size());
    up_groups = memory.take<RowGroup>(groups), down_groups = memory.take<RowGroup>(groups);
    group_count = memory.take<int64_t>(1);
    inner = {memory.take<float>(count * inner_width), inner_width};
    outer = {memory.take<float>(count * width), width};
    bytes = memory.used();
  }

  LinearOp up(const ExpertsOp& op) const {
    return linear_op(outer, inner, op.experts[0].gate, op.experts[0].up, op.activation);
  }
  LinearOp down(const ExpertsOp& op) const {
    return linear_op(inner, outer, op.experts[0].down, {}, Activation::kNone);
  }

 private:
  static LinearOp linear_op(Rows<float> in, Rows<float> out, Packed weight, Packed up,
                            Activation activation) {
    return {{in.data, in.stride}, {}, out, {}, weight, up, nullptr, nullptr, activation, -1, -1};
  }
};

// The best first. Of equal scores, the lower expert's counts as better.
void choose(const ExpertsOp& op, const float* scores, int* experts, float* weights) {
  for (int expert = 0; expert < std::ssize(op.experts); ++expert) {
    int place = std::min(expert, op.chosen);
    for (; place > 0 && scores[expert] > scores[experts[place - 1]]; --place) {
      if (place < op.chosen) experts[place] = experts[place - 1];
    }
    if (place < op.chosen) experts[place] = expert;
  }
  float total = 0;
  for (int i = 0; i < op.chosen; ++i) total += weights[i] = std::exp(scores[experts[i]] - scores[experts[0]]);
  for (int i = 0; i < op.chosen; ++i) {
    weights[i] = weights[i] / total * (op.expert_scales ? op.expert_scales[experts[i]] : 1.f);
  }
}

void sort_by_expert(const ExpertsOp& op, const Pairs& pairs, int count) {
  std::fill_n(pairs.ends, op.experts.size(), 0);
  for (int pair = 0; pair < count; ++pair) ++pairs.ends[pairs.experts[pair]];
  int64_t groups = 0;
  for (int index = 0, first = 0; index < std::ssize(op.experts); ++index) {
    const Expert& expert = op.experts[index];
    const int end = pairs.ends[index] += first;
    for (; first < end; ++groups) {
      const int rows = std::min(kBlockRows, end - first);
      pairs.up_groups[groups] = {first, rows, &expert.gate, &expert.up};
      pairs.down_groups[groups] = {first, rows, &expert.down, nullptr};
      first += rows;
    }
  }
  *pairs.group_count = groups;
  for (int pair = 0; pair < count; ++pair) pairs.places[pair] = --pairs.ends[pairs.experts[pair]];
}

void add_up(const ExpertsOp& op, const Pairs& pairs, int64_t row, int64_t first_pair) {
  const float shared_weight = op.shared ? 1.f / (1.f + std::exp(-op.scores[row][op.experts.size()])) : 0.f;
  for (int64_t i = 0; i < pairs.width; i += kLanes) {
    const int64_t left = pairs.width - i;
    Floats sum{};
    for (int64_t pair = first_pair; pair < first_pair + op.chosen; ++pair) {
      sum = fma(load_some(pairs.outer[pairs.places[pair]] + i, left), splat(pairs.weights[pair]), sum);
    }
    if (op.shared) sum = fma(load_some(op.shared[row] + i, left), splat(shared_weight), sum);
    if (op.residual) sum += load_some(op.residual[row] + i, left);
    store_some(op.output[row] + i, sum, left);
  }
}

}  // namespace

ScratchSize experts_scratch(const ExpertsOp& op) {
  const Pairs pairs(Carver(), op);
  return {.each = std::max(linear_scratch(pairs.up(op)).each, linear_scratch(pairs.down(op)).each),
          .shared = pairs.bytes};
}

void experts(const ExpertsOp& op, int64_t all_rows, Member& member) {
  const Pairs pairs(Carver(member.shared_scratch()), op);
  for (int64_t first = 0; first < all_rows; first += kSortedRows) {
    const int64_t rows = std::min(kSortedRows, all_rows - first);
    member.share(rows, [&](int64_t row) {
      choose(op, op.scores[first + row], pairs.experts + row * op.chosen, pairs.weights + row * op.chosen);
    });
    member.share(1, [&](int64_t) { sort_by_expert(op, pairs, rows * op.chosen); });
    member.share(rows, [&](int64_t row) {
      const int* places = pairs.places + row * op.chosen;
      normalize(op.norm, op.input[first + row], pairs.width, pairs.outer[places[0]]);
      for (int i = 1; i < op.chosen; ++i)
        std::copy_n(pairs.outer[places[0]], pairs.width, pairs.outer[places[i]]);
    });
    const size_t groups = *pairs.group_count;
    grouped_linear(pairs.up(op), {pairs.up_groups, groups}, member);
    grouped_linear(pairs.down(op), {pairs.down_groups, groups}, member);
    member.share(rows, [&](int64_t row) { add_up(op, pairs, first + row, row * op.chosen); });
  }
}

}  // namespace foveal::FOVEAL_ISA
