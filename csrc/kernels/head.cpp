// The largest outputs of a matrix in planes, for a sampler that needs no others.
//
// The high plane alone gives every output to within a known error. Only the panels that could then still
// hold one of the largest are multiplied in full. The others keep their coarse outputs, which are lower.
#include <functional>

#include "kernels/panel.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

// The error is bounded in exact arithmetic. Float sums add under a ten-thousandth of that for each group.
constexpr float kErrorOfAnInput = kCoarseError * 1.02f;

struct OwnScratch {
  Rounded inputs;
  float* errors;  // [rows, groups]: the most that a group can err, for a column whose scale is 1
  float* sums;    // [rows, kColumns]
  size_t bytes;

  OwnScratch(Carver&& memory, const Packed& weight)
      : inputs(memory, weight.inputs),
        errors(memory.take<float>(kMostHeadRows * weight.groups())),
        sums(memory.take<float>(kMostHeadRows * kColumns)),
        bytes(memory.used()) {}
};

struct SharedScratch {
  Rows<float> lows, highs;  // [rows, panels]: the bounds on each panel's largest output
  float* thresholds;        // [rows]: what the least of the largest outputs must reach
  size_t bytes;

  SharedScratch(Carver&& memory, const Packed& weight)
      : lows{memory.take<float>(kMostHeadRows * weight.panels()), weight.panels()},
        highs{memory.take<float>(kMostHeadRows * weight.panels()), weight.panels()},
        thresholds(memory.take<float>(kMostHeadRows)),
        bytes(memory.used()) {}
};

class Head {
 public:
  Head(const HeadOp& op, int rows, const Member& member)
      : op_(op),
        weight_(op.weight),
        rows_(rows),
        own_(Carver(member.scratch()), weight_),
        shared_(Carver(member.shared_scratch()), weight_) {}

  void round_rows() const {
    for (int64_t group = 0; group < weight_.groups(); ++group) {
      const int count = weight_.group_size(group);
      for_tiles({0, rows_}, [&](RowRange tile) {
        own_.inputs.set_group(tile, group, {op_.input[tile.begin] + group * kGroup, op_.input.stride}, count);
      });
      for (int row = 0; row < rows_; ++row) {
        const int16_t* values = own_.inputs.at(row, group);
        int magnitudes = 0;
        for (int chunk = 0; chunk * kChunk < count; ++chunk) {
          for (int i = 0; i < kChunk; ++i) magnitudes += std::abs(values[chunk * kTileChunk + i]);
        }
        const float scale = own_.inputs.scales[group * kBlockRows + row];
        own_.errors[row * weight_.groups() + group] = magnitudes * scale * kErrorOfAnInput;
      }
    }
  }

  void estimate(int64_t panel) const {
    std::fill_n(own_.sums, rows_ * kColumns, 0.f);
    add_coarse_panel(weight_, panel, own_.inputs, {0, rows_}, {own_.sums, kColumns});
    write(panel);
    const int columns = columns_of(panel);
    for (int row = 0; row < rows_; ++row) {
      Floats low = splat(-INFINITY), high = low;
      for (int i = 0; i < columns; i += kLanes) {
        const Floats sum = load(own_.sums + row * kColumns + i), error = error_of(panel, row, i);
        low = max(keep_first(sum - error, columns - i, low), low);
        high = max(keep_first(sum + error, columns - i, high), high);
      }
      shared_.lows[row][panel] = max_lane(low);
      shared_.highs[row][panel] = max_lane(high);
    }
  }

  // Each panel's low bound belongs to another output, so the largest `count` outputs reach the least of
  // those.
  void set_threshold(int row) const {
    float *first = shared_.lows[row], *last = first + weight_.panels();
    std::replace_if(first, last, [](float low) { return std::isnan(low); }, -INFINITY);
    std::partial_sort(first, first + op_.count, last, std::greater());
    shared_.thresholds[row] = first[op_.count - 1];
  }

  void refine(int64_t panel) const {
    bool may_count = false;
    for (int row = 0; row < rows_; ++row) may_count |= shared_.highs[row][panel] >= shared_.thresholds[row];
    if (!may_count) return;
    std::fill_n(own_.sums, rows_ * kColumns, 0.f);
    add_panel(weight_, panel, own_.inputs, {0, rows_}, {own_.sums, kColumns});
    write(panel);
  }

 private:
  int columns_of(int64_t panel) const {
    return std::min<int64_t>(kColumns, weight_.outputs - panel * kColumns);
  }

  Floats error_of(int64_t panel, int row, int column) const {
    const int64_t groups = weight_.groups();
    Floats error{};
    for (int64_t group = 0; group < groups; ++group) {
      const Floats scales = load(weight_.panel_scales(panel) + group * kColumns + column);
      error = fma(scales, splat(own_.errors[row * groups + group]), error);
    }
    return error;
  }

  void write(int64_t panel) const {
    const int columns = columns_of(panel);
    for (int row = 0; row < rows_; ++row) {
      for (int i = 0; i < columns; i += kLanes) {
        store_some(op_.output[row] + panel * kColumns + i, load(own_.sums + row * kColumns + i), columns - i);
      }
    }
  }

  const HeadOp& op_;
  const Packed& weight_;
  const int rows_;
  const OwnScratch own_;
  const SharedScratch shared_;
};

}  // namespace

ScratchSize head_scratch(const HeadOp& op) {
  return {OwnScratch(Carver(), op.weight).bytes, SharedScratch(Carver(), op.weight).bytes};
}

void head(const HeadOp& op, int64_t rows, Member& member) {
  constexpr int kPanelsInTask = 16;
  const Head head(op, rows, member);
  const int64_t panels = op.weight.panels();
  const auto for_panels = [&](auto visit) {
    member.share(ceil_div(panels, kPanelsInTask), [&](int64_t task) {
      const int64_t end = std::min(panels, (task + 1) * kPanelsInTask);
      for (int64_t panel = task * kPanelsInTask; panel < end; ++panel) visit(panel);
    });
  };
  head.round_rows();
  for_panels([&](int64_t panel) { head.estimate(panel); });
  member.share(rows, [&](int64_t row) { head.set_threshold(row); });
  for_panels([&](int64_t panel) { head.refine(panel); });
}

}  // namespace foveal::FOVEAL_ISA
