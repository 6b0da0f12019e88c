#include <deque>

#include "dispatch.h"
#include "harness.h"
#include "inputs.h"
#include "reference.h"
#include "self_check.h"
#include "weight.h"

namespace foveal::testing {
namespace {

struct Bounded {
  double value, error;
};

// The RMS error of a rotated product, as a share of |x||w| / sqrt(inputs). Rounding errs by 0.29 steps.
// Rotated values are about normal, and the largest of 256 lies 3 deviations out: 42 steps to a deviation.
// Short sums allow norms of 213 and 148 for 32 values, which leaves 35 and 23 steps.
double byte_noise(const Packed& packed) {
  return packed.rotated->group == kSpan ? std::hypot(0.29 / 35, 0.29 / 23) : std::hypot(0.29 / 42, 0.29 / 42);
}

// The most that a product errs, as a share of |x||w|. Equal elements can all round one way, by half a step.
// Others stay within five deviations, even where one of them puts all of a row's norm in its last span.
double rounding_of(const Weight& weight, Kind kind = kNormal) {
  if (!weight.packed.rotated) return kind == kAllEqual ? kAlignedRounding : kRounding;
  return byte_noise(weight.packed) * (kind == kAllEqual ? std::sqrt(2) * 0.5 / 0.29 : 5 / std::sqrt(kSpan));
}

Bounded product(const Doubles& x, const Weight& weight, int64_t output, double rounding) {
  const float* row = weight.floats[output];
  return {dot(x.data(), row, x.size()), rounding * length(x.data(), x.size()) * length(row, x.size())};
}

// Runs `op` on the rows of `x`, `chunk` at a time.
Table run(const InstructionSet& kernels, LinearOp op, const Table& x, int threads = 1, int64_t chunk = 1000,
          std::vector<AdapterRun> adapters = {}) {
  Table y(x.rows, op.weight.outputs);
  const Threads team(threads, kernels.linear_scratch(op));
  for (int64_t first = 0; first < x.rows; first += chunk) {
    LinearOp part = op;
    part.input = x.in(first);
    part.output = y.out(first);
    if (op.residual) part.residual.data = op.residual[first];
    team.run(
        [&](Member& member) { kernels.linear(part, std::min(chunk, x.rows - first), adapters, member); });
    for (AdapterRun& adapter : adapters) adapter.first -= chunk;
  }
  return y;
}

LinearOp plain(const Weight& weight) { return {.weight = weight.packed, .site = -1, .up_site = -1}; }

bool is_product(const Table& y, const Table& x, const Weight& weight, Kind kind) {
  bool close = true;
  for (int row = 0; row < y.rows; ++row) {
    const Doubles input(x[row], x[row + 1]);
    for (int output = 0; output < y.width; ++output) {
      const Bounded expected = product(input, weight, output, rounding_of(weight, kind));
      close &= std::abs(y[row][output] - expected.value) <= expected.error;
    }
  }
  return close;
}

void test_product(const InstructionSet& kernels, Kind kind, int rows, int outputs, int inputs,
                  float scale = 1) {
  const Table x = draw(kind, rows, inputs, scale);
  const Table floats = draw(kind, outputs, inputs);
  for (int bits : {16, 15}) {
    const Weight weight(kernels, floats, bits);
    expect(is_product(run(kernels, plain(weight), x), x, weight, kind),
           label("linear of bits, kind and shape", {bits, kind, rows, outputs, inputs}));
  }
}

// The identity reads out the weights as rounded, which the products must then match as closely as at 16 bits.
void test_narrow(const InstructionSet& kernels, int bits, Kind kind, int rows, int outputs, int inputs) {
  Weight weight(kernels, draw(kind, outputs, inputs), bits);
  Table identity = draw(kAllEqual, inputs, inputs, 0);
  for (int i = 0; i < inputs; ++i) identity[i][i] = 1;
  const Table rounded = run(kernels, plain(weight), identity);
  double error = 0, total = 0;
  for (int output = 0; output < outputs; ++output) {
    for (int i = 0; i < inputs; ++i) {
      float& value = weight.floats[output][i];
      error += std::pow(value - rounded[i][output], 2), total += std::pow(value, 2);
      value = rounded[i][output];
    }
  }
  const std::string name =
      label("narrow linear of bits, kind and shape", {bits, kind, rows, outputs, inputs});
  // A step is the block's peak over half the codes, and errs by 0.29 steps RMS. No peak exceeds the root
  // of the block's size, in RMS.
  const int block = bits == 12 ? kGroup : kSpan / 2;
  expect(std::sqrt(error / total) <= 0.29 * std::sqrt(block) / (1 << (bits - 1)), name + ": its weights");

  const Table x = draw(kind, rows, inputs), y = run(kernels, plain(weight), x);
  expect(is_product(y, x, weight, kind), name);
  expect(same_bits(run(kernels, plain(weight), x, 3, 1), y), name + " row by row on three threads");
}

// Norm, biases, activation, gate and residual, with an adapter of `rank` on the middle rows. It scales
// the gate's outputs, and not the up projection's.
class Fused {
 public:
  Fused(const InstructionSet& kernels, int rows, int inputs, int rank, Activation activation, bool centered,
        bool rotated = false)
      : kernels_(kernels), x_(draw(kNormal, rows, inputs)), residual_(draw(kNormal, rows, kOutputs)) {
    for (float& value : x_.values) value += 2;
    for (int site = 0; site < 2; ++site) {
      norm_[site] = draw(kNormal, 1, inputs);
      biases_[site] = draw(kNormal, 1, kOutputs);
      weights_.emplace_back(kernels, draw(kNormal, kOutputs, inputs, 1 / std::sqrt(inputs)), rotated ? 8 : 16,
                            rotated);
      shrinks_.emplace_back(kernels, draw(kNormal, rank, inputs, 1 / std::sqrt(inputs)));
      expands_.emplace_back(kernels, draw(kNormal, kOutputs, rank, 1 / std::sqrt(rank)));
      updates_.push_back({shrinks_[site].packed, expands_[site].packed});
    }
    scale_ = draw(kNormal, 1, kOutputs);
    updates_[0].scale = scale_[0];
    adapted_ = {1, rows - 3, updates_};
    op_ = {.residual = residual_.in(),
           .norm = {norm_[0][0], centered ? norm_[1][0] : nullptr, 1e-5f, centered},
           .weight = weights_[0].packed,
           .up = weights_[1].packed,
           .bias = biases_[0][0],
           .up_bias = biases_[1][0],
           .activation = activation,
           .site = 0,
           .up_site = 1};
  }

  Table result(int threads = 1, int64_t chunk = 1000) const {
    return run(kernels_, op_, x_, threads, chunk, {adapted_});
  }

  bool matches_reference() const {
    constexpr double kSteepestActivation = 1.13;
    const Table y = result();
    bool close = true;
    for (int64_t row = 0; row < x_.rows; ++row) {
      const std::vector<Bounded> gates = project(row, 0), ups = project(row, 1);
      for (int i = 0; i < kOutputs; ++i) {
        const double gate = activated(op_.activation, gates[i].value);
        const double error = kSteepestActivation * gates[i].error * (std::abs(ups[i].value) + ups[i].error) +
                             std::abs(gate) * ups[i].error;
        close &= std::abs(y[row][i] - (gate * ups[i].value + residual_[row][i])) <= error;
      }
    }
    return close;
  }

 private:
  static constexpr int kOutputs = 37;

  std::vector<Bounded> project(int64_t row, int site) const {
    const Doubles x = normalized(x_[row], x_.width, op_.norm);
    Doubles shrunk, errors;
    const bool is_adapted = row >= adapted_.first && row < adapted_.first + adapted_.count;
    if (is_adapted) {
      for (int64_t i = 0; i < shrinks_[site].floats.rows; ++i) {
        const Bounded element = product(x, shrinks_[site], i, kRounding);
        shrunk.push_back(element.value);
        errors.push_back(element.error);
      }
    }
    std::vector<Bounded> outputs;
    for (int i = 0; i < kOutputs; ++i) {
      const Bounded base = product(x, weights_[site], i, rounding_of(weights_[site]));
      const Bounded update = product(shrunk, expands_[site], i, kRounding);
      const double carried = product(errors, expands_[site], i, 1).error;  // by Cauchy-Schwarz
      const double scale = is_adapted && site == 0 ? scale_[0][i] : 1;
      outputs.push_back({scale * (base.value + update.value) + biases_[site][0][i],
                         std::abs(scale) * (base.error + update.error + carried)});
    }
    return outputs;
  }

  const InstructionSet& kernels_;
  Table x_, residual_, norm_[2], biases_[2], scale_;
  std::deque<Weight> weights_, shrinks_, expands_;  // by site: the gate's, then the up projection's
  std::vector<LowRank> updates_;
  AdapterRun adapted_;
  LinearOp op_;
};

// Through the bias, which is not rounded.
void test_activation(const InstructionSet& kernels, Activation activation) {
  std::vector<float> inputs = {-1e4, -90, 90, 1e4, NAN};
  for (float x = -12; x < 12; x += 0.09f) inputs.push_back(x);
  const Weight zeros(kernels, draw(kAllEqual, inputs.size(), 1, 0));
  LinearOp op = plain(zeros);
  op.bias = inputs.data();
  op.activation = activation;
  const Table y = run(kernels, op, draw(kAllEqual, 1, 1));
  bool close = true;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const double expected = activated(activation, inputs[i]);
    close &= std::isnan(expected) ? std::isnan(y[0][i])
                                  : std::abs(y[0][i] - expected) <= 1e-6 * (1 + std::abs(expected));
  }
  expect(close, label("activation", {static_cast<int>(activation)}));
}

void test_not_finite(const InstructionSet& kernels, float poison, bool rotated = false) {
  const Weight weight(kernels, draw(kNormal, 9, 299), rotated ? 8 : 16, rotated);
  Table x = draw(kNormal, 4, 299);
  const Table clean = run(kernels, plain(weight), x);
  std::fill(x[1], x[3], 0.f);
  x[2][0] = x[3][298] = poison;
  const Table y = run(kernels, plain(weight), x);
  expect(same_bits(y, clean, 0, 1), "a row is unharmed by its neighbours");
  expect(std::all_of(y[1], y[2], [](float value) { return value == 0; }), "a row of zeros gives zeros");
  expect(std::all_of(y[2], y[4], [](float value) { return std::isnan(value); }),
         "a row that is not finite gives NaN");
}

void test_schedules(const InstructionSet& kernels, bool rotated) {
  const Fused fused(kernels, 111, 261, 3, Activation::kGelu, true, rotated);
  const Table whole = fused.result();
  constexpr int kSchedules[][2] = {
      {1, 1}, {2, 7}, {3, 111}, {4, 50}, {9, 111}};  // the last two round together
  for (auto [threads, chunk] : kSchedules) {
    expect(same_bits(fused.result(threads, chunk), whole),
           label("linear on threads, in chunks", {threads, chunk}));
  }
}

// Spikes of one sign bring the sums of two elements nearest to overflow. Each number of tiles prefetches its
// own way.
void test_twins(const InstructionSet& kernels, const InstructionSet& twin, int bits, Kind kind) {
  constexpr int kInputs = 281;
  Table x = draw(kind, 43, kInputs), floats = draw(kind, 9, kInputs);
  for (int i = 0; i < 9; ++i) x[i][i] = floats[i][i + 8] = 1e4f;
  const Weight own(kernels, floats, bits), other(twin, floats, bits);
  const Table expected = run(twin, plain(other), x);
  for (int chunk : {43, 16}) {
    expect(same_bits(run(kernels, plain(own), x, 1, chunk), expected),
           label("Winograd's tile with bits, kind and rows", {bits, kind, chunk}));
  }
}

void test_rotated_product(const InstructionSet& kernels, Kind kind, int rows, int outputs, int inputs,
                          float scale = 1) {
  const Weight weight(kernels, draw(kind, outputs, inputs), 8, true);
  Table x = draw(kind, rows, inputs, scale);
  std::transform(weight.floats[0], weight.floats[1], x[0],
                 [&](float w) { return w * scale; });  // nearest to overflow
  expect(is_product(run(kernels, plain(weight), x), x, weight, kind),
         label("rotated linear of kind and shape", {kind, rows, outputs, inputs}));
}

// Without the rotation an outlier would coarsen its group, and without its signs a common mean would.
void test_rotated_noise(const InstructionSet& kernels, float outlier, float mean) {
  const Weight weight(kernels, draw(kNormal, 40, kGroup), 8, true);
  Table x = draw(kNormal, 40, kGroup);
  for (float& value : x.values) value += mean;
  for (int row = 0; row < x.rows; ++row) x[row][row] += outlier;
  const Table y = run(kernels, plain(weight), x);
  double errors = 0, squares = 0;
  for (int row = 0; row < y.rows; ++row) {
    for (int output = 0; output < y.width; ++output) {
      const double exact = dot(x[row], weight.floats[output], kGroup);
      errors += std::pow(y[row][output] - exact, 2), squares += exact * exact;
    }
  }
  expect(std::sqrt(errors / squares) < 1.15 * byte_noise(weight.packed),
         label("rotated noise with outlier and mean", {int(outlier), int(mean)}));
}

}  // namespace

void test_rotated(const InstructionSet& kernels) {
  expect(multiplies_bytes_rightly(kernels), "the tile passes its own check");
  ByteKernels faulty = *kernels.bytes;
  faulty.weight_offset += 1;
  expect(!multiplies_bytes_rightly(extended(kernels, "faulty", faulty)), "a faulty tile fails its own check");

  constexpr int kShapes[][3] = {{1, 1, 1}, {9, 33, 65}, {5, 7, 191}, {33, 5, 256}, {97, 3, 449}};
  for (Kind kind : kKinds) {
    for (auto [rows, outputs, inputs] : kShapes) test_rotated_product(kernels, kind, rows, outputs, inputs);
  }
  for (float scale : {1e-25f, 1e25f}) test_rotated_product(kernels, kNormal, 3, 9, 70, scale);
  for (auto [outlier, mean] : {std::pair(0, 0), {100, 0}, {0, 10}})
    test_rotated_noise(kernels, outlier, mean);
  for (float poison : kNotFinite) test_not_finite(kernels, poison, true);
  expect(Fused(kernels, 15, 75, 5, Activation::kSilu, true, true).matches_reference(),
         "fused rotated linear");
  test_schedules(kernels, true);
}

void test_linear(const InstructionSet& kernels) {
  constexpr int kShapes[][3] = {{1, 1, 1},     {1, 33, 17},  {5, 7, 255},
                                {13, 65, 256}, {97, 3, 257}, {2, 3, 18944}};
  for (Kind kind : kKinds) {
    for (auto [rows, outputs, inputs] : kShapes) test_product(kernels, kind, rows, outputs, inputs);
  }
  for (int rows = 1; rows <= 12; ++rows) test_product(kernels, kNormal, rows, 9, 35);  // every tile height
  for (float scale : {1e-25f, 1e25f}) test_product(kernels, kNormal, 3, 9, 70, scale);
  for (float poison : kNotFinite) test_not_finite(kernels, poison);
  for (int bits : {12, 8, 4}) {
    for (Kind kind : kKinds) test_narrow(kernels, bits, kind, 2, 9, 257);
    for (int rows : {1, 3, 7, 13, 40}) test_narrow(kernels, bits, kNormal, rows, 131, 17);
  }

  if (const InstructionSet* twin = plain_twin(kernels)) {
    for (int bits : {16, 15, 12, 8, 4}) {
      for (Kind kind : kKinds) test_twins(kernels, *twin, bits, kind);
    }
  }

  using enum Activation;
  for (Activation activation : {kNone, kSilu, kGelu, kGeluTanh, kQuickGelu}) {
    test_activation(kernels, activation);
    for (bool centered : {false, true}) {
      expect(Fused(kernels, 15, 75, 5, activation, centered).matches_reference(),
             label("fused linear with activation and centring", {static_cast<int>(activation), centered}));
    }
  }
  for (int rank : {1, 300, kMaxRank}) {
    expect(Fused(kernels, 5, 19, rank, kSilu, false).matches_reference(), label("adapter of rank", {rank}));
  }

  test_schedules(kernels, false);

  const Weight weight(kernels, draw(kNormal, 3, 17), 12);
  const Table x = draw(kNormal, 2 * kBlockRows - 1, 17);
  expect(same_bits(run(kernels, plain(weight), x), run(kernels, plain(weight), x, 2)),
         "tall blocks and low ones agree");
}

}  // namespace foveal::testing
