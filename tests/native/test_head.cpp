#include "weight.h"

namespace foveal::testing {
namespace {

Table whole_product(const InstructionSet& kernels, const Weight& weight, const Table& x) {
  Table y(x.rows, weight.packed.outputs);
  const LinearOp op{.input = x.in(), .output = y.out(), .weight = weight.packed, .site = -1, .up_site = -1};
  Threads(1, kernels.linear_scratch(op)).run([&](Member& member) { kernels.linear(op, x.rows, {}, member); });
  return y;
}

Table best_product(const InstructionSet& kernels, const Weight& weight, const Table& x, int count) {
  Table y(x.rows, weight.packed.outputs);
  const HeadOp op{x.in(), y.out(), weight.packed, count};
  Threads(3, kernels.head_scratch(op)).run([&](Member& member) { kernels.head(op, x.rows, member); });
  return y;
}

// Each output that reaches the last of the largest is exact, and no other reaches it.
bool has_the_largest(const Table& actual, const Table& whole, int count) {
  bool is_right = true;
  for (int64_t row = 0; row < whole.rows; ++row) {
    std::vector<float> sorted(whole[row], whole[row + 1]);
    std::ranges::sort(sorted, std::greater());
    for (int64_t i = 0; i < whole.width; ++i) {
      is_right &= whole[row][i] >= sorted[count - 1] ? actual[row][i] == whole[row][i]
                                                     : actual[row][i] < sorted[count - 1];
    }
  }
  return is_right;
}

}  // namespace

void test_head(const InstructionSet& kernels) {
  constexpr int kOutputs = 777, kInputs = 270;
  for (Kind kind : kKinds) {
    const Weight weight(kernels, draw(kind, kOutputs, kInputs), 12);
    for (auto [rows, count] : {std::pair(1, 1), {kMostHeadRows, 3}}) {
      const Table x = draw(kind, rows, kInputs), whole = whole_product(kernels, weight, x);
      const Table best = best_product(kernels, weight, x, count);
      const std::string name = label("a head of kind, rows and count", {kind, rows, count});
      expect(has_the_largest(best, whole, count), name);
      if (kind == kNormal && rows == 1) expect(!same_bits(best, whole), name + " leaves some outputs coarse");
    }
  }

  // The low plane adds all that it can to one row, and takes all that it can from a row that looks better.
  Table floats = draw(kAllEqual, kOutputs, kInputs, 0);
  std::fill(floats[5], floats[6], 15.f);
  std::fill(floats[700], floats[701], 16.f);
  std::fill_n(floats[700] + 1, 17, 0.f);
  for (int row : {5, 700}) floats[row][0] = floats[row][kGroup] = 2047;
  const Weight weight(kernels, floats, 12);
  Table x = draw(kAllEqual, 2, kInputs);
  const Table whole = whole_product(kernels, weight, x);
  expect(whole[0][5] > whole[0][700] && has_the_largest(best_product(kernels, weight, x, 1), whole, 1),
         "a head whose high plane misleads");

  x[1][3] = NAN;
  const Table poisoned = best_product(kernels, weight, x, 1);
  expect(has_nan(poisoned, 1) && poisoned[0][5] == whole[0][5],
         "a NaN shows in its row of a head and no other");
}

}  // namespace foveal::testing
