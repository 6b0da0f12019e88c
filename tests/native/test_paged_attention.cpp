#include "harness.h"
#include "inputs.h"
#include "reference.h"

namespace foveal::testing {
namespace {

struct Shape {
  int heads, kv_heads, dim, tokens, window = 0;
};

// One sequence.
struct Paged : Shape {
  Table qkv, rotation, query_norm, key_norm;

  Paged(Shape shape, Kind kind, bool normed)
      : Shape(shape),
        qkv(draw(kind == kHeavyTailed ? kNormal : kind, tokens, (heads + 2 * kv_heads) * dim)),
        rotation(draw_rotation(tokens, dim)) {
    const Table values = draw(kind, tokens, kv_heads * dim);
    for (int row = 0; row < tokens; ++row) {
      std::copy_n(values[row], values.width, qkv[row + 1] - values.width);
      if (kind == kAllEqual && row > 0)
        std::copy_n(rotation[0], dim, rotation[row]);  // so the keys stay equal
    }
    if (normed) {
      query_norm = draw(kNormal, 1, dim);
      key_norm = draw(kNormal, 1, dim);
    }
  }

  static Norm norm(const Table& weight) { return {weight[0], nullptr, 1e-5f, false}; }

  // A first step of `prompt` tokens, then steps of `chunk`. Those also compute the first `guests` tokens
  // again, as a second sequence, so that runs of different lengths meet.
  Table run(const InstructionSet& kernels, int threads, int prompt, int chunk = 1, int guests = 0) const {
    std::vector<int32_t> pages(ceil_div(tokens, kPageTokens));
    for (size_t i = 0; i < pages.size(); ++i) pages[i] = pages.size() - i;
    const int32_t guest_page = 0;
    const int64_t page_bytes = kv_heads * kernels.head_page_bytes(dim);
    const auto cache = stale_memory((pages.size() + 1) * page_bytes);
    Table output(tokens, heads * dim);
    const PagedAttentionOp op{
        qkv.in(), rotation.in(), output.out(), {cache.get(), page_bytes}, norm(query_norm), norm(key_norm),
        heads,    kv_heads,      dim,          {.window = window}};
    const Threads team(threads, kernels.paged_attention_scratch(op));
    for (int first = 0, end = prompt; first < tokens; first = end, end = std::min(tokens, end + chunk)) {
      std::vector<TokenRun> runs;
      if (guests && first >= guests) runs.push_back({0, guests, 0, &guest_page});
      for (int i = first; i < end; i += kRunTokens)
        runs.push_back({i, std::min(kRunTokens, end - i), i, pages.data()});
      team.run([&](Member& member) { kernels.paged_attention(op, runs, member); });
    }
    return output;
  }

  // Checks every `stride`th token, from the last.
  bool matches_reference(const Table& output, int stride) const {
    const auto prepared = [&](int row, int head, const Table& weight) {
      return rotated(normalized(qkv[row] + head * dim, dim, norm(weight)), rotation[row]);
    };
    AttentionCheck check;
    for (int head = 0; head < heads; ++head) {
      const int key_head = heads + head / (heads / kv_heads);
      std::vector<Doubles> keys;
      for (int row = 0; row < tokens; ++row) keys.push_back(prepared(row, key_head, key_norm));
      for (int row = tokens - 1; row >= 0; row -= stride) {
        const int first = window ? std::max(0, row + 1 - window) : 0;
        check.add(prepared(row, head, query_norm), std::span(keys).subspan(first, row + 1 - first),
                  {qkv[first] + (key_head + kv_heads) * dim, qkv.width}, output[row] + head * dim);
      }
    }
    return check.passed();
  }
};

}  // namespace

void test_paged_attention(const InstructionSet& kernels) {
  constexpr Shape kShapes[] = {{1, 1, 2, 263},  {6, 2, 64, 19},  {7, 1, 22, 35},   {1, 1, 256, 17},
                               {1, 1, 512, 17}, {2, 2, 16, 131}, {1, 1, 4, 150, 9}};
  for (Kind kind : kKinds) {
    for (Shape shape : kShapes) {
      const Paged paged(shape, kind, shape.kv_heads == 2);
      expect(
          paged.matches_reference(paged.run(kernels, 1, shape.tokens - 3), 1 + shape.tokens / 50),
          label("paged attention of kind, heads and size", {kind, shape.heads, shape.kv_heads, shape.dim}));
    }
  }

  // On several threads, the small steps past 128 tokens give each block of keys a task of its own.
  constexpr int kSchedules[][4] = {
      {1, 1, 1, 0}, {3, 250, 1, 0}, {8, 120, 5, 2}, {7, 100, 53, 0}, {2, 127, 127, 3}};
  for (Shape shape : {Shape{4, 2, 10, 270}, Shape{13, 1, 6, 135}, Shape{2, 1, 4, 270, 131}}) {
    const Paged paged(shape, kHeavyTailed, true);
    const Table whole = paged.run(kernels, 1, shape.tokens);
    if (const InstructionSet* twin = plain_twin(kernels)) {
      expect(same_bits(paged.run(*twin, 1, shape.tokens), whole),
             label("paged attention by the plain tile", {shape.heads}));
    }
    for (auto [threads, prompt, chunk, guests] : kSchedules) {
      expect(same_bits(paged.run(kernels, threads, std::min(prompt, shape.tokens - 9), chunk, guests), whole),
             label("paged attention on threads, in chunks", {shape.heads, threads, prompt, chunk}));
    }
  }

  const Paged clean({1, 1, 6, 134}, kNormal, false);
  const Table expected = clean.run(kernels, 1, 134);
  for (int operand = 0; operand < 3; ++operand) {
    for (float poison : kNotFinite) {
      Paged poisoned = clean;
      poisoned.qkv[126][operand * 6 + 1] = poison;
      const Table output = poisoned.run(kernels, 2, 130);
      expect(same_bits(output, expected, 0, 126), "a NaN does not reach earlier tokens");
      expect(has_nan(output, 126) && has_nan(output, 133) == (operand > 0),
             "a NaN reaches the tokens that see it");
    }
  }
}

}  // namespace foveal::testing
