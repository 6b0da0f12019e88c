#include <numeric>

#include "harness.h"
#include "inputs.h"
#include "reference.h"

namespace foveal::testing {
namespace {

struct Shape {
  int heads, dim;
  std::vector<int> queries, keys;  // in each segment
};

struct Attention {
  Shape shape;
  Table query, key, value, rotation;

  Attention(const Shape& shape, Kind kind) : shape(shape) {
    const auto sum = [](const std::vector<int>& lengths) {
      return std::reduce(lengths.begin(), lengths.end());
    };
    const Kind scoring = kind == kHeavyTailed ? kNormal : kind;
    query = draw(scoring, sum(shape.queries), shape.heads * shape.dim);
    key = draw(scoring, sum(shape.keys), query.width);
    value = draw(kind, key.rows, query.width);
    if (kind == kNormal && shape.queries == shape.keys) rotation = draw_rotation(key.rows, shape.dim);
  }

  Table run(const InstructionSet& kernels, int threads = 1, bool in_bytes = false) const {
    std::vector<KeyRun> key_runs;
    std::vector<QueryRun> query_runs;
    for (int s = 0, first_query = 0, first_key = 0; s < std::ssize(shape.keys); ++s) {
      const int queries = shape.queries[s], keys = shape.keys[s];
      for (int i = 0; i < queries; i += kRunQueries) {
        query_runs.push_back({first_query + i, std::min(kRunQueries, queries - i), std::ssize(key_runs),
                              ceil_div(keys, kRunKeys)});
      }
      for (int i = 0; i < keys; i += kRunKeys)
        key_runs.push_back({first_key + i, std::min(kRunKeys, keys - i)});
      first_query += queries;
      first_key += keys;
    }
    Table output(query.rows, query.width);
    const AttentionOp op{query.in(),
                         key.in(),
                         value.in(),
                         rotation.in(),
                         output.out(),
                         shape.heads,
                         shape.dim,
                         key_runs.data(),
                         query_runs.data(),
                         std::ssize(key_runs),
                         std::ssize(query_runs)};
    Threads(threads, kernels.attention_scratch(op)).run([&](Member& member) {
      (in_bytes ? kernels.bytes->attention : kernels.attention)(op, member);
    });
    return output;
  }

  bool matches_reference(const Table& output) const {
    AttentionCheck check;
    for (int column = 0; column < query.width; column += shape.dim) {
      const auto head = [&](const Table& table, int row) {
        return rotated(normalized(table[row] + column, shape.dim, {}),
                       rotation.rows ? rotation[row] : nullptr);
      };
      for (int s = 0, row = 0, first_key = 0; s < std::ssize(shape.keys); first_key += shape.keys[s++]) {
        std::vector<Doubles> keys;
        for (int i = 0; i < shape.keys[s]; ++i) keys.push_back(head(key, first_key + i));
        for (const int end = row + shape.queries[s]; row < end; ++row) {
          check.add(head(query, row), keys, {value[first_key] + column, value.width}, output[row] + column);
        }
      }
    }
    return check.passed();
  }
};

double relative_error(const Table& actual, const Table& expected) {
  double errors = 0, squares = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    errors += std::pow(actual.values[i] - expected.values[i], 2);
    squares += std::pow(expected.values[i], 2);
  }
  return std::sqrt(errors / squares);
}

void test_not_finite(const InstructionSet& kernels, bool in_bytes) {
  const Attention clean({1, 18, {9, 14}, {9, 14}}, kNormal);
  const Table expected = clean.run(kernels, 1, in_bytes);
  for (Table Attention::* operand : {&Attention::query, &Attention::key, &Attention::value}) {
    for (float poison : kNotFinite) {
      Attention poisoned = clean;
      (poisoned.*operand)[12][3] = poison;
      const Table output = poisoned.run(kernels, 1, in_bytes);
      expect(has_nan(output, 12) && same_bits(output, expected, 0, 9),
             "a NaN shows in its segment and no other");
    }
  }
}

}  // namespace

// Rounding normal values to 8 bits errs by 0.6%, for each of the queries, keys and values. A probability is
// about a sixth of its block's largest, and so errs by 0.7%. Together that is 1.3%.
void test_byte_attention(const InstructionSet& kernels) {
  constexpr double kNoise = 0.016;
  const Shape shapes[] = {
      {1, 2, {1}, {1}}, {2, 72, {13, 18, 1}, {13, 18, 1}}, {1, 64, {35}, {270}}, {1, 256, {13}, {13}}};
  for (const Shape& shape : shapes) {
    const Attention attention(shape, kNormal);
    const Table output = attention.run(kernels, 1, true);
    const std::string name = label("attention in bytes of heads and size", {shape.heads, shape.dim});
    expect(relative_error(output, attention.run(kernels)) < kNoise, name);
    expect(same_bits(attention.run(kernels, 5, true), output), name + " on five threads");
  }

  // What all keys have in common changes no probability, and what all values have is only added.
  Attention shifted({1, 64, {35}, {270}}, kNormal);
  const Table expected = shifted.run(kernels);
  for (float& key : shifted.key.values) key += 100;
  for (float& value : shifted.value.values) value += 100;
  Table output = shifted.run(kernels, 1, true);
  for (float& value : output.values) value -= 100;
  expect(relative_error(output, expected) < kNoise, "attention in bytes with a large mean");
  test_not_finite(kernels, true);
}

void test_attention(const InstructionSet& kernels) {
  const Shape shapes[] = {{1, 2, {1}, {1}},
                          {2, 72, {13, 18, 1}, {13, 18, 1}},
                          {1, 64, {7, 2}, {7, 513}},
                          {1, 256, {13}, {13}},
                          {2, 5, {3, 101}, {257, 9}}};
  for (Kind kind : kKinds) {
    for (const Shape& shape : shapes) {
      const Attention attention(shape, kind);
      const Table output = attention.run(kernels);
      const std::string name = label("attention of kind, heads and size", {kind, shape.heads, shape.dim});
      expect(attention.matches_reference(output), name);
      if (kind == kNormal) expect(same_bits(attention.run(kernels, 5), output), name + " on five threads");
      if (const InstructionSet* twin = plain_twin(kernels))
        expect(same_bits(attention.run(*twin), output), name + " by the plain tile");
    }
  }

  Attention far_apart({1, 32, {13}, {270}}, kHeavyTailed);  // each query's own key wins by thousands
  far_apart.key = draw(kNormal, 270, 32, 30);
  for (int row = 0; row < 13; ++row) std::copy_n(far_apart.key[22 * row], 32, far_apart.query[row]);
  expect(far_apart.matches_reference(far_apart.run(kernels)), "attention with scores far apart");

  test_not_finite(kernels, false);
}

}  // namespace foveal::testing
