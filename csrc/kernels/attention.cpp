// Attention without a cache or a mask, over packed segments: vision towers and resamplers.
#include "kernels/query_tile.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int kRowsAhead = 12;
constexpr int kRunTiles = kRunQueries / kTileRows;

// One head's keys and values for one key run. Keys have a scale each; values have one a dimension.
class KeyBlock {
 public:
  KeyBlock(std::byte* memory, const AttentionOp& op)
      : dim_(op.head_dim),
        key_dim_(round_up(dim_, kChunk)),
        capacity_(round_up(op.longest_key_run, 2 * kChunk)) {
    static_assert(2 * kChunk % kColumns == 0);
    Carver carver(memory);
    keys_ = carver.take<int16_t>(capacity_ * key_dim_);
    values_ = carver.take<int16_t>(capacity_ * round_up(dim_, kColumns));
    key_scales_ = carver.take<float>(capacity_);
    value_scales_ = carver.take<float>(round_up(dim_, kColumns));
    bytes_ = carver.used();
  }

  size_t bytes() const { return bytes_; }

  void set_key(int index, const float* key) {
    const int column = index % kColumns;
    key_scales_[index] =
        quantize_column(key, dim_, keys_ + (index - column) * key_dim_ + 2 * column, kColumns);
  }

  // As `quantize`, but down the columns, with a dimension in each lane.
  void set_values(Rows<const float> values, int count) {
    for (int first = 0; first < round_up(dim_, kColumns); first += kLanes) {
      const auto value = [&](int key) {
        return key < count && first < dim_ ? load_some(values[key] + first, dim_ - first) : Floats{};
      };
      Floats peak = splat(kTiny), squares{};
      for (int key = 0; key < count; ++key) peak = max(peak, abs(value(key)));
      const Floats inverse = 1.f / peak;
      for (int key = 0; key < count; ++key) squares += (value(key) * inverse) * (value(key) * inverse);
      const Floats multiplier = inverse * min(splat(kMaxElement), kMaxNorm / sqrt(squares));
      store(value_scales_ + first, 1.f / multiplier);
      int16_t* out = values_ + first / kColumns * capacity_ * kColumns + first % kColumns * 2;
      for (int key = 0; key < round_up(count, kChunk); key += 2) {
        const Ints even = to_ints(value(key) * multiplier), odd = to_ints(value(key + 1) * multiplier);
        store(out + key * kColumns, (even & 0xffff) | (odd << 16));
      }
    }
  }

  Panel keys(int panel) const { return {keys_ + panel * kColumns * key_dim_}; }
  Panel values(int panel) const { return {values_ + panel * kColumns * capacity_}; }
  const float* key_scales(int key) const { return key_scales_ + key; }
  const float* value_scales(int dimension) const { return value_scales_ + dimension; }

  static Floats weigh(int, Floats p, int, Spread& spread) {
    spread.total = fma(p, p, spread.total);
    return p;
  }
  static float multiplier(const Spread& spread) {  // the largest probability is 1
    return std::min(kMaxElement, kMaxNorm / std::sqrt(sum_lanes(spread.total)));
  }

 private:
  int dim_, key_dim_, capacity_;
  int16_t *keys_, *values_;
  float *key_scales_, *value_scales_;
  size_t bytes_;
};

}  // namespace

ScratchSize attention_scratch(const AttentionOp& op) {
  return {.each = kRunTiles * sizeof(QueryTile),
          .shared = op.heads * op.key_run_count * KeyBlock(nullptr, op).bytes()};
}

void attention(const AttentionOp& op, Member& member) {
  const int dim = op.head_dim;
  const size_t block_bytes = KeyBlock(nullptr, op).bytes();
  const auto block_at = [&](int64_t head, int64_t run) {
    return KeyBlock(member.shared_scratch() + (head * op.key_run_count + run) * block_bytes, op);
  };
  float buffer[kMaxHeadDim];
  const auto rotated = [&](Rows<const float> rows, int64_t row, int64_t head) {
    return prepare_head(rows[row] + head * dim, dim, Norm{}, op.rotation ? op.rotation[row] : nullptr,
                        buffer);
  };

  member.share(op.heads * op.key_run_count, [&](int64_t task) {
    const int64_t head = task / op.key_run_count, index = task % op.key_run_count;
    const KeyRun run = op.key_runs[index];
    KeyBlock block = block_at(head, index);
    for (int key = 0; key < run.count; ++key) {
      prefetch(op.key[run.first + std::min<int64_t>(key + kRowsAhead, run.count - 1)] + head * dim, dim);
      prefetch(op.value[run.first + key] + head * dim, dim);
      block.set_key(key, rotated(op.key, run.first + key, head));
    }
    block.set_values({op.value[run.first] + head * dim, op.value.stride}, run.count);
  });

  QueryTile* tiles = reinterpret_cast<QueryTile*>(member.scratch());
  member.share(op.heads * op.query_run_count, [&](int64_t task) {
    const int64_t head = task / op.query_run_count;
    const QueryRun run = op.query_runs[task % op.query_run_count];
    const int tile_count = ceil_div(run.count, kTileRows);
    for (int i = 0; i < tile_count; ++i)
      tiles[i].reset(std::min<int>(kTileRows, run.count - i * kTileRows), dim);
    for (int i = 0; i < run.count; ++i) {
      tiles[i / kTileRows].set_query(i % kTileRows, rotated(op.query, run.first + i, head));
    }
    // A few at a time between the tiles, it asks for this run's outputs and the next run's queries.
    const QueryRun next = op.query_runs[(task + 1) % op.query_run_count];
    const int rows_each = ceil_div(kRunQueries, tile_count * run.key_runs);
    int asked = 0;
    const auto ask_ahead = [&] {
      for (const int end = asked + rows_each; asked < end; ++asked) {
        if (asked < run.count) prefetch(op.output[run.first + asked] + head * dim, dim);
        if (asked < next.count) prefetch(op.query[next.first + asked] + head * dim, dim);
      }
    };
    for (int64_t index = run.first_key_run; index < run.first_key_run + run.key_runs; ++index) {
      Visible visible;
      std::fill_n(visible.end, kTileRows, visible.keys = op.key_runs[index].count);
      const KeyBlock block = block_at(head, index);
      for (int i = 0; i < tile_count; ++i) ask_ahead(), tiles[i].attend(block, visible);
    }
    for (int i = 0; i < run.count; ++i) {
      tiles[i / kTileRows].write(i % kTileRows, op.output[run.first + i] + head * dim);
    }
  });
}

}  // namespace foveal::FOVEAL_ISA
