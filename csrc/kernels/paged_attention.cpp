// Causal attention over the paged cache: QK norm, rotary, cache write, attend.
#include <utility>

#include "kernels/query_tile.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int kTokensAhead = 4;

// A step with more rows has tasks enough, and would only pay for storing its blocks' parts.
constexpr int kMaxSplitRows = 64;
constexpr size_t kPartsBytes = 16 << 20;  // one token of 32 heads of 128, at a context of about 120,000

// The keys that the token at `index` sees are those from `first_seen` up to `end_seen`.
int64_t first_seen(const PagedAttentionOp& op, int64_t index) {
  return op.kind.window ? std::max<int64_t>(0, index + 1 - op.kind.window) : 0;
}
int64_t end_seen(const PagedAttentionOp& op, const TokenRun& run, int64_t index) {
  return std::max(index + 1, op.kind.sees_spans ? run.span_end : 0);
}

// The blocks that any token of a run sees.
struct Blocks {
  int64_t first, end;
  Blocks(const PagedAttentionOp& op, const TokenRun& run)
      : first(first_seen(op, run.first_index) / kRunKeys),
        end(ceil_div(end_seen(op, run, run.first_index + run.count - 1), kRunKeys)) {}
};

class Kernel {
 public:
  explicit Kernel(const PagedAttentionOp& op)
      : op_(op), layout_(op.head_dim), dim_(op.head_dim), group_(op.heads / op.kv_heads) {}

  void write(const TokenRun& run, int kv_head) const {
    for (int64_t i = 0; i < run.count; ++i) {
      const int64_t row = run.first_row + i, index = run.first_index + i, slot = index % kPageTokens;
      std::byte* page = page_of(run, index, kv_head);
      float buffer[kMaxHeadDim];
      const int key_block = op_.query_blocks() + kv_head;
      const int value_block = key_block + (op_.kind.keys_are_values ? 0 : op_.kv_heads);
      if (i + kTokensAhead < run.count) {
        prefetch(head(row + kTokensAhead, key_block), dim_);
        prefetch(head(row + kTokensAhead, value_block), dim_);
      }
      const float* key = rotated(row, key_block, op_.key_norm, buffer);
      layout_.key_scales(page)[slot] = quantize_column(key, dim_, layout_.keys(page) + 2 * slot, kPageTokens);

      int16_t value[kMaxHeadDim];
      const float* given = head(row, value_block);
      layout_.value_scales(page)[slot] =
          quantize(prepare_head(given, dim_, op_.value_norm, nullptr, buffer), dim_, value, kChunk);
      int16_t* out = layout_.values(page) + slot / 2 * 2 * layout_.value_dim + slot % 2;
      for (int d = 0; d < dim_; ++d) out[2 * d] = value[d];
    }
  }

  // The tiles' rows run over (token, query head of this key head).
  void reset(const TokenRun& run, QueryTile* tiles) const {
    const int rows = run.count * group_;
    for (int first = 0; first < rows; first += kTileRows) {
      tiles[first / kTileRows].reset(std::min(kTileRows, rows - first), dim_);
    }
  }

  void set_queries(const TokenRun& run, int kv_head, QueryTile* tiles) const {
    reset(run, tiles);
    for (int i = 0; i < run.count * group_; ++i) {
      const int64_t row = run.first_row + i / group_;
      float buffer[kMaxHeadDim];
      const int block = (kv_head * group_ + i % group_) * (op_.kind.gated ? 2 : 1);
      if (row + kTokensAhead < run.first_row + run.count) prefetch(head(row + kTokensAhead, block), dim_);
      prefetch(op_.output[row] + (kv_head * group_ + i % group_) * dim_, dim_);
      tiles[i / kTileRows].set_query(i % kTileRows, rotated(row, block, op_.query_norm, buffer));
    }
  }

  PageBlock block(const TokenRun& run, int kv_head, int64_t index) const {
    const int64_t last = end_seen(op_, run, run.first_index + run.count - 1) - 1;
    PageBlock block(layout_);
    for (int p = 0; p < kBlockPages; ++p) {
      block.pages[p] = page_of(run, std::min(index * kRunKeys + p * kPageTokens, last), kv_head);
      // A stream's pages are cold, and the tile reads them in strides that the processor cannot foresee.
      if (run.count == 1 && index * kRunKeys + p * kPageTokens <= last) {
        prefetch(layout_.key_scales(block.pages[p]), layout_.bytes() / sizeof(float));
      }
    }
    const bool is_written = (index + 1) * kRunKeys <= last + 1;
    if (kWinograd && is_written && run.count * group_ >= 2 * kTileRows) block.compute_starts();
    return block;
  }

  // Calls visit(tile, keys visible to each row) for the tiles that see any of a block.
  template <class Visit>
  void for_tiles(const TokenRun& run, int64_t block, Visit visit) const {
    const int rows = run.count * group_;
    for (int first = 0; first < rows; first += kTileRows) {
      const int height = std::min(kTileRows, rows - first);
      const auto within = [&](int64_t key) {
        return std::clamp<int64_t>(key - block * kRunKeys, 0, kRunKeys);
      };
      Visible visible;
      for (int r = 0; r < height; ++r) {
        const int64_t index = run.first_index + (first + r) / group_;
        const int begin = within(first_seen(op_, index)), end = within(end_seen(op_, run, index));
        if (begin >= end) continue;
        visible.first[r] = begin;
        visible.keys = visible.end[r] = end;
      }
      if (visible.keys) visit(first / kTileRows, visible);
    }
  }

  void write_output(const TokenRun& run, int kv_head, const QueryTile* tiles) const {
    for (int i = 0; i < run.count * group_; ++i) {
      const int64_t row = run.first_row + i / group_, own = kv_head * group_ + i % group_;
      float* out = op_.output[row] + own * dim_;
      tiles[i / kTileRows].write(i % kTileRows, out);
      for (int d = 0; op_.kind.gated && d < dim_; d += kLanes) {
        const Floats gate = load_some(head(row, 2 * own + 1) + d, dim_ - d);
        store_some(out + d, times_sigmoid(load_some(out + d, dim_ - d), gate), dim_ - d);
      }
    }
  }

 private:
  const float* head(int64_t row, int index) const { return op_.qkv[row] + index * dim_; }

  // Adjacent pairs are moved apart. Queries and keys both are, which leaves their products as they were.
  const float* rotated(int64_t row, int index, const Norm& norm, float* buffer) const {
    const AttentionKind& kind = op_.kind;
    if (!kind.unrotated && !kind.adjacent_pairs) {
      return prepare_head(head(row, index), dim_, norm, op_.rotation[row], buffer);
    }
    float normalized[kMaxHeadDim];
    const float* x = prepare_head(head(row, index), dim_, norm, nullptr, normalized);
    const int half = (dim_ - kind.unrotated) / 2;
    std::copy_n(x, dim_, buffer);
    for (int i = 0; kind.adjacent_pairs && i < half; ++i)
      buffer[i] = x[2 * i], buffer[half + i] = x[2 * i + 1];
    return prepare_head(buffer, 2 * half, Norm{}, op_.rotation[row], buffer);
  }

  std::byte* page_of(const TokenRun& run, int64_t index, int kv_head) const {
    return op_.cache[run.pages[index / kPageTokens]] + kv_head * layout_.bytes();
  }

  const PagedAttentionOp& op_;
  const PageLayout layout_;
  const int dim_, group_;
};

// Whether a step gives each block of keys a task of its own, and where those leave their parts.
struct Split {
  int64_t blocks = 0, tiles;  // the most that any run has
  size_t part_bytes;
  bool pays;

  Split(const PagedAttentionOp& op, std::span<const TokenRun> runs, int threads) {
    int64_t rows = 0, most_tokens = 0, work = 0, most_work = 0;
    for (const TokenRun& run : runs) {
      const int64_t seen = Blocks(op, run).end - Blocks(op, run).first;
      rows += run.count;
      work += op.kv_heads * run.count * seen;
      most_tokens = std::max(most_tokens, run.count);
      most_work = std::max(most_work, run.count * seen);
      blocks = std::max(blocks, seen);
    }
    const int64_t queries = most_tokens * (op.heads / op.kv_heads);
    tiles = ceil_div(queries, kTileRows);
    part_bytes = QueryTile::part_bytes(std::min<int64_t>(queries, kTileRows), op.head_dim);
    // Unsplit, the longest task would be over half of a thread's share, and others would wait for it.
    pays = threads > 1 && blocks > 1 && 2 * most_work * threads > work && rows <= kMaxSplitRows &&
           offset(op.kv_heads * runs.size(), 0, 0) <= kPartsBytes;
  }

  size_t offset(int64_t task, int64_t block, int tile) const {
    return ((task * blocks + block) * tiles + tile) * part_bytes;
  }
};

}  // namespace

int64_t head_page_bytes(int head_dim) { return PageLayout(head_dim).bytes(); }

ScratchSize paged_attention_scratch(const PagedAttentionOp& op) {
  return {.each = ceil_div(kRunTokens * int64_t{op.heads / op.kv_heads}, kTileRows) * sizeof(QueryTile),
          .shared = kPartsBytes};
}

void paged_attention(const PagedAttentionOp& op, std::span<const TokenRun> runs, Member& member) {
  const Kernel kernel(op);
  QueryTile* tiles = reinterpret_cast<QueryTile*>(member.scratch());
  const int64_t tasks = op.kv_heads * runs.size();
  const auto locate = [&](int64_t task) {
    return std::pair<TokenRun, int>(runs[task % runs.size()], task / runs.size());
  };
  member.share(op.kind.shared ? 0 : tasks, [&](int64_t task) {
    const auto [run, kv_head] = locate(task);
    kernel.write(run, kv_head);
  });

  const Split split(op, runs, member.team_size());
  std::byte* parts = member.shared_scratch();
  if (split.pays) {
    int64_t held = -1;
    member.share(tasks * split.blocks, [&](int64_t piece) {
      const int64_t task = piece / split.blocks, part = piece % split.blocks;
      const auto [run, kv_head] = locate(task);
      const int64_t index = Blocks(op, run).first + part;
      if (index >= Blocks(op, run).end) return;
      if (std::exchange(held, task) != task) kernel.set_queries(run, kv_head, tiles);
      const PageBlock block = kernel.block(run, kv_head, index);
      kernel.for_tiles(run, index, [&](int tile, const Visible& visible) {
        tiles[tile].write_part(block, visible, parts + split.offset(task, part, tile));
      });
    });
  }
  member.share(tasks, [&](int64_t task) {
    const auto [run, kv_head] = locate(task);
    split.pays ? kernel.reset(run, tiles) : kernel.set_queries(run, kv_head, tiles);
    const Blocks blocks(op, run);
    for (int64_t index = blocks.first; index < blocks.end; ++index) {
      if (split.pays) {
        kernel.for_tiles(run, index, [&](int tile, const Visible&) {
          tiles[tile].add_part(parts + split.offset(task, index - blocks.first, tile));
        });
      } else {
        const PageBlock block = kernel.block(run, kv_head, index);
        kernel.for_tiles(run, index,
                         [&](int tile, const Visible& visible) { tiles[tile].attend(block, visible); });
      }
    }
    kernel.write_output(run, kv_head, tiles);
  });
}

}  // namespace foveal::FOVEAL_ISA
