// The kernels of recurrent, sparse and quantised layers, against sums in double precision.
#include <numeric>

#include "harness.h"
#include "inputs.h"
#include "reference.h"

namespace foveal::testing {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Recurrence : DeltaShape {
  static constexpr int kRows = 41;
  Table input = draw(kNormal, kRows, input_width()), filter = draw(kNormal, taps, channels());
  Table rates = draw(kAllEqual, 1, value_heads, 0.1f), biases = draw(kNormal, 1, value_heads);
  Table gains = draw(kNormal, 1, value_dim), steps = draw(kNormal, kRows, 2 * value_heads);

  Table run(const InstructionSet& kernels, int threads, int chunk) const {
    Table output(kRows, value_heads * value_dim), states(2, value_heads * head_floats());
    const GatedDeltaOp op{*this,       input.in(),   steps.in(),
                          filter.in(), output.out(), states.out(),
                          rates[0],    biases[0],    {gains[0], nullptr, 1e-6f, false}};
    const Threads team(threads, kernels.gated_delta_scratch(op));
    for (int first = 0, source = -1; first < kRows; first += chunk, source = source == 0) {
      const StateSave save{std::min(chunk, kRows - first), source == 0};
      const StateRun run{first, save.tokens, source, {&save, 1}};
      team.run([&](Member& member) { kernels.gated_delta(op, {&run, 1}, member); });
    }
    return output;
  }

  Doubles mixed(int row, int first, int count, bool to_unit_length) const {
    Doubles x(count);
    for (int i = 0; i < count; ++i) {
      for (int back = 0; back < std::min(taps, row + 1); ++back)
        x[i] += double{filter[taps - 1 - back][first + i]} * input[row - back][first + i];
      x[i] *= sigmoid(x[i]);
    }
    const double length = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6));
    for (double& each : x) each /= to_unit_length ? length : 1;
    return x;
  }

  bool matches_reference(const Table& output, int head) const {
    std::vector<Doubles> columns(value_dim, Doubles(key_dim));
    const int key_head = head / (value_heads / key_heads);
    for (int row = 0; row < kRows; ++row) {
      const Doubles query = mixed(row, key_head * key_dim, key_dim, true);
      const Doubles key = mixed(row, (key_heads + key_head) * key_dim, key_dim, true);
      const Doubles value = mixed(row, 2 * key_heads * key_dim + head * value_dim, value_dim, false);
      const float *gates = input[row] + channels() + head * value_dim, *own = steps[row] + head;
      const double decay = std::pow(1 + std::exp(own[value_heads] + biases[0][head]), -rates[0][head]);
      Doubles read(value_dim);
      for (int j = 0; j < value_dim; ++j) {
        Doubles& column = columns[j];
        const double error =
            value[j] - decay * std::inner_product(key.begin(), key.end(), column.begin(), 0.0);
        for (int i = 0; i < key_dim; ++i) column[i] = decay * column[i] + sigmoid(own[0]) * key[i] * error;
        read[j] = std::inner_product(query.begin(), query.end(), column.begin(), 0.0) / std::sqrt(key_dim);
      }
      const double size =
          std::sqrt(std::inner_product(read.begin(), read.end(), read.begin(), 0.0) / value_dim + 1e-6);
      for (int j = 0; j < value_dim; ++j) {
        const double expected = read[j] / size * gains[0][j] * gates[j] * sigmoid(gates[j]);
        if (!(std::abs(output[row][head * value_dim + j] - expected) < 1e-3)) return false;
      }
    }
    return true;
  }
};

// A matrix in memory of its own.
struct Weights {
  Table source;
  Packed packed;
  std::shared_ptr<std::byte> values, scales;

  explicit Weights(Packed shape) : packed(shape) {
    const auto zeroed = [](size_t bytes) {
      const auto memory = stale_memory(bytes);
      std::memset(memory.get(), 0, bytes);
      return memory;
    };
    values = zeroed(2 * packed.panels() * packed.panel_words());
    scales = zeroed(4 * packed.panels() * packed.groups() * packed.columns);
    packed.values = reinterpret_cast<int16_t*>(values.get());
    packed.scales = reinterpret_cast<float*>(scales.get());
  }

  Weights(const InstructionSet& kernels, int outputs, int inputs)
      : Weights({.outputs = outputs, .inputs = inputs, .columns = kernels.columns}) {
    source = draw(kNormal, outputs, inputs, 0.2f);
    Threads(1, {}).run([&](Member& member) { kernels.pack(packed, source.in(), 0, outputs, member); });
  }

  double times(int output, const Doubles& x) const {
    return std::inner_product(x.begin(), x.end(), source[output], 0.0);
  }
};

void test_codes(const InstructionSet& kernels, int bits, int run) {
  constexpr int kRows = 9, kOutputs = 35, kInputs = 300;
  const Table scales = draw(kNormal, kOutputs, ceil_div(kInputs, run)),
              offsets = draw(kNormal, kOutputs, scales.width);
  std::vector<int8_t> codes(kOutputs * kInputs);
  for (int8_t& code : codes) code = static_cast<int>(generator() % (1 << bits)) - (1 << (bits - 1));
  const Weights weights(
      {.outputs = kOutputs, .inputs = kInputs, .columns = kernels.columns, .bits = bits, .code_run = run});
  const CodedRows source{
      {codes.data(), kInputs}, scales.in(), run == kCodeBlock ? offsets.in() : Rows<const float>{}};
  Threads(2, {}).run(
      [&](Member& member) { kernels.pack_codes(weights.packed, source, 0, kOutputs, member); });
  const Table input = draw(kNormal, kRows, kInputs);
  Table output(kRows, kOutputs), alone(1, kOutputs);
  for (Table* out : {&output, &alone}) {
    const LinearOp op{input.in(),        {}, out->out(), {}, weights.packed, {}, nullptr, nullptr,
                      Activation::kNone, -1, -1};
    Threads(2, kernels.linear_scratch(op)).run([&](Member& member) {
      kernels.linear(op, out->rows, {}, member);
    });
  }
  bool is_right = same_bits(output, alone, 0, 1);
  for (int column = 0; column < kOutputs; ++column) {
    Doubles weight(kInputs);
    for (int i = 0; i < kInputs; ++i)
      weight[i] = double{scales[column][i / run]} * codes[column * kInputs + i] +
                  (run == kCodeBlock ? offsets[column][i / run] : 0);
    for (int row = 0; row < kRows; ++row) {
      is_right &= std::abs(output[row][column] - dot(weight.data(), input[row], kInputs)) <
                  kRounding * length(weight.data(), kInputs) * length(input[row], kInputs);
    }
  }
  expect(is_right, label("a product with codes of bits, in runs of", {bits, run}));
}

void test_experts(const InstructionSet& kernels) {
  constexpr int kRows = 520, kWidth = 11, kInner = 5, kExperts = 3;  // more rows than are sorted at a time
  std::vector<Weights> weights;
  std::vector<Expert> experts;
  for (int i = 0; i < 3 * kExperts; ++i)
    weights.emplace_back(kernels, i % 3 < 2 ? kInner : kWidth, i % 3 < 2 ? kWidth : kInner);
  for (int i = 0; i < 3 * kExperts; i += 3)
    experts.push_back({weights[i].packed, weights[i + 1].packed, weights[i + 2].packed});
  const Table input = draw(kNormal, kRows, kWidth), scores = draw(kNormal, kRows, kExperts),
              gains = draw(kAllEqual, 1, kWidth);
  const Norm norm{gains[0], nullptr, 1e-6f, false};
  Table output(kRows, kWidth);
  const ExpertsOp op{input.in(), {},      scores.in(), {}, output.out(),
                     norm,       experts, nullptr,     2,  Activation::kSilu};
  Threads(3, kernels.experts_scratch(op)).run([&](Member& member) { kernels.experts(op, kRows, member); });
  bool is_right = true;
  for (int row = 0; row < kRows; ++row) {
    const Doubles x = normalized(input[row], kWidth, norm);
    Doubles sum(kWidth), inner(kInner);
    double total = 0;
    for (int expert = 0; expert < kExperts; ++expert) {
      if (scores[row] + expert == std::min_element(scores[row], scores[row + 1])) continue;
      const Weights* own = &weights[3 * expert];
      for (int i = 0; i < kInner; ++i)
        inner[i] = own[0].times(i, x) * sigmoid(own[0].times(i, x)) * own[1].times(i, x);
      for (int i = 0; i < kWidth; ++i) sum[i] += std::exp(scores[row][expert]) * own[2].times(i, inner);
      total += std::exp(scores[row][expert]);
    }
    for (int i = 0; i < kWidth; ++i) is_right &= std::abs(output[row][i] - sum[i] / total) < 1e-3;
  }
  expect(is_right, "each row adds up its two best experts");
}

}  // namespace

void test_layer_kinds(const InstructionSet& kernels) {
  for (DeltaShape shape : {DeltaShape{2, 4, 5, 67, 4}, DeltaShape{1, 1, 17, 3, 1}}) {
    const Recurrence recurrence{shape};
    const Table whole = recurrence.run(kernels, 1, Recurrence::kRows);
    for (int head = 0; head < shape.value_heads; ++head)
      expect(recurrence.matches_reference(whole, head),
             label("the delta rule's head", {head, shape.value_dim}));
    for (int chunk : {1, 7})
      expect(same_bits(recurrence.run(kernels, 3, chunk), whole), label("the delta rule in chunks", {chunk}));
  }
  test_experts(kernels);
  for (int bits : {4, 6, 8}) {
    for (int run : {kChunk, kCodeBlock}) test_codes(kernels, bits, run);
  }
}

}  // namespace foveal::testing
