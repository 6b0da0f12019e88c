// Attention without a cache or a mask, over packed segments: vision towers and resamplers.
//
// Each query has a lane of its own, and keys and value dimensions are the tile's rows. So the softmax needs
// no sum across lanes, and its probabilities are the second product's right operand as they stand.
#pragma once

#include <limits>
#include <optional>

#include "kernels/key_block.h"

namespace foveal::FOVEAL_ISA {

// Calls finish(row, low columns, high columns) for each row. The tiles are so short that a call to each would
// cost a good part of their time, so the whole ones are inlined.
template <class Format, class Finish>
[[gnu::noinline]] void multiply(const LeftOperand left, int rows, int chunks, const Panel right,
                                const int32_t* column_starts, const Finish finish) {
  const auto from = [&](int first) {
    return [=](int row, Floats low, Floats high) { finish(first + row, low, high); };
  };
  const int16_t* tile = left.values;
  int first = 0;
  for (; first + kTileRows <= rows; first += kTileRows, tile += left.chunks * kTileChunk) {
    Format::multiply_whole(tile, chunks, right, {left.starts + first, column_starts}, from(first));
  }
  if (first < rows) Format::multiply_low(rows - first, tile, chunks, right, left.starts + first, from(first));
}

// One head of up to kColumns queries, which meets a block of keys at a time.
template <class Format>
class QueryPanel {
 public:
  QueryPanel(Carver& memory, int dim)
      : dim_(dim),
        chunks_(chunks_of<Format>(dim)),
        rounded_(memory.take<Ints[2]>(round_up(chunks_ * kChunkWords, kLanes))),
        exact_(memory.take<Floats[2]>(round_up(dim, kLanes))),
        output_(memory.take<Floats[2]>(round_up(dim, kLanes))) {}

  // Calls query(index, buffer) for each.
  template <class Query>
  void start(int count, Query query) {
    for (int half = 0; half < 2; ++half) {
      start_half(half, count - half * kLanes, query);
      peaks_[half] = splat(std::numeric_limits<float>::lowest());
      sums_[half] = Floats{};
    }
    Format::start_columns(queries(), chunks_, starts_);
    std::fill_n(output_[0], 2 * round_up(dim_, kLanes), Floats{});
  }

  void attend(const KeyBlock<Format>& block, int keys) {
    const int chunks = chunks_of<Format>(keys);
    Floats scores[kRunKeys][2];
    score(block.keys, keys, scores);
    for (int key = keys; key < chunks * kChunkWords * Format::kPerWord; ++key) {
      scores[key][0] = scores[key][1] = splat(-INFINITY);
    }
    Ints weights[kRunKeys / Format::kPerWord][2];
    Shares shares[2];
    for (int half = 0; half < 2; ++half) {
      const Floats rounded = peak_of(scores, half, chunks) * scales_[half];
      const Floats peak = fma(abs(rounded), splat(0x1p-23f), rounded);  // upward, so that no score exceeds it
      const Floats sum = weigh(scores, half, chunks, peak, weights);
      shares[half] = merge(half, peak + score_of_mean(block, half), sum);
    }
    mix(block, chunks, Panel{reinterpret_cast<const int16_t*>(weights)}, shares);
  }

  void write(int count, Rows<float> out) const {
    for (int half = 0; half * kLanes < count; ++half) {
      const Floats inverse = 1.f / sums_[half];
      for (int first = 0; first < dim_; first += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = output_[first + i][half] * inverse;
        transpose(square);
        for (int i = 0; i < std::min(kLanes, count - half * kLanes); ++i) {
          store_some(out[half * kLanes + i] + first, square[i], dim_ - first);
        }
      }
    }
  }

 private:
  // What the earlier blocks and the new one each count for, and the sum of the new one's probabilities.
  struct Shares {
    Floats earlier, block, sum;
  };

  Panel queries() const { return {reinterpret_cast<const int16_t*>(rounded_)}; }

  template <class Query>
  void start_half(int half, int count, Query query) {
    alignas(64) int16_t rounded[kLanes][kMaxHeadDim];
    alignas(
        64) float buffers[kLanes][kMaxHeadDim + kLanes];  // the padding spreads them over the cache's sets
    const float* given[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      if (i >= count) std::fill_n(buffers[i], dim_, 0.f);
      given[i] = i < count ? query(half * kLanes + i, buffers[i]) : buffers[i];
    }
    // Scores are kept in units of log 2. A scale of 0 would turn a hidden key's infinity into NaN.
    const float unit = kLog2E / std::sqrt(float(dim_));
    for (int i = 0; i < kLanes; ++i) {
      const float scale = Format::round_query(given[i], dim_, rounded[i]) * unit;
      scales_[half][i] = scale == 0 ? 1.f : scale;
    }
    for (int word = 0; word < chunks_ * kChunkWords; word += kLanes) {
      Ints square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = load<Ints>(rounded[i] + 2 * word);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) rounded_[word + i][half] = square[i];
    }
    for (int first = 0; Format::kCentresKeys && first < dim_; first += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = load_some(given[i] + first, dim_ - first) * unit;
      transpose(square);
      for (int i = 0; i < kLanes; ++i) exact_[first + i][half] = square[i];
    }
  }

  // The scores still lack their queries' scales, which are positive and so cannot change their order.
  void score(const LeftOperand& keys, int count, Floats (*scores)[2]) const {
    multiply<Format>(keys, count, chunks_, queries(), starts_,
                     [scores, scales = keys.scales](int key, Floats low, Floats high) {
                       const Floats scale = splat(scales[key]);
                       scores[key][0] = low * scale;
                       scores[key][1] = high * scale;
                     });
  }

  static Floats peak_of(const Floats (*scores)[2], int half, int chunks) {
    Floats peaks[4];
    std::fill_n(peaks, 4, splat(-INFINITY));
    for (int key = 0; key < chunks * kChunkWords * Format::kPerWord; key += 4) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) peaks[i] = max(peaks[i], scores[key + i][half]);
    }
    return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
  }

  // Rounds the probabilities, of which the largest is the format's, and gives their sum.
  Floats weigh(const Floats (*scores)[2], int half, int chunks, Floats peak, Ints (*weights)[2]) const {
    const Floats scale = scales_[half];
    Floats sums[Format::kPerWord] = {};
#pragma GCC unroll 2
    for (int word = 0; word < chunks * kChunkWords; ++word) {
      weights[word][half] = Format::stored(words_of<Format>([&](int i) {
        const Floats p =
            rough_exp2(fma(scores[word * Format::kPerWord + i][half], scale, -peak), Format::kPowers);
        sums[i] += p;
        return to_ints(p);
      }));
    }
    for (int i = 1; i < Format::kPerWord; ++i) sums[0] += sums[i];
    return sums[0];
  }

  Floats score_of_mean(const KeyBlock<Format>& block, int half) const {
    Floats sums[4] = {};
    for (int first = 0; Format::kCentresKeys && first < dim_; first += 4) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        sums[i] = fma(exact_[first + i][half], splat(block.key_mean[first + i]), sums[i]);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // The block was scaled to its own peak, so this brings it and the earlier blocks to their common one.
  Shares merge(int half, Floats peak, Floats sum) {
    const Floats top = max(peaks_[half], peak);
    const Shares shares{exp2(peaks_[half] - top), exp2(peak - top), sum};
    sums_[half] = fma(sum, shares.block, sums_[half] * shares.earlier);
    peaks_[half] = top;
    return shares;
  }

  void mix(const KeyBlock<Format>& block, int chunks, Panel weights, const Shares* shares) const {
    alignas(64) int32_t starts[kColumns];
    Format::start_columns(weights, chunks, starts);
    const auto add = [out = output_, scales = block.values.scales, means = block.value_mean, shares](
                         int row, Floats low, Floats high) {
      const auto added = [&](int half, Floats x) {
        x = fma(splat(means[row]), shares[half].sum, x * scales[row]);
        return fma(x, shares[half].block, out[row][half] * shares[half].earlier);
      };
      const Floats new_low = added(0, low), new_high = added(1, high);
      out[row][0] = new_low;
      out[row][1] = new_high;
    };
    multiply<Format>(block.values, dim_, chunks, weights, starts, add);
  }

  const int dim_, chunks_;
  Ints (*const rounded_)[2];   // [words, halves], a right operand
  Floats (*const exact_)[2];   // [dim, halves], if the format centres keys
  Floats (*const output_)[2];  // [dim, halves]
  Floats scales_[2], peaks_[2], sums_[2];
  alignas(64) int32_t starts_[kColumns];
};

constexpr int kRunPanels = kRunQueries / kColumns;

template <class Format>
class TowerAttention {
 public:
  explicit TowerAttention(const AttentionOp& op)
      : op_(op), block_bytes_(KeyBlock<Format>(Carver(), op).bytes) {}

  ScratchSize scratch() const {
    Carver memory;
    for (int i = 0; i < kRunPanels; ++i) QueryPanel<Format>(memory, op_.head_dim);
    return {.each = std::max(memory.used(), kRunKeys * key_stride() * sizeof(float)),
            .shared = op_.heads * op_.key_run_count * block_bytes_};
  }

  void run(Member& member) const {
    member.share(op_.heads * op_.key_run_count, [&](int64_t task) {
      round_keys(task / op_.key_run_count, task % op_.key_run_count, member);
    });
    member.share(op_.heads * op_.query_run_count, [&](int64_t task) {
      attend(task / op_.query_run_count, task % op_.query_run_count, member);
    });
  }

 private:
  int64_t key_stride() const { return round_up(op_.head_dim, kLanes); }

  KeyBlock<Format> block_at(int head, int64_t index, const Member& member) const {
    return {Carver(member.shared_scratch() + (head * op_.key_run_count + index) * block_bytes_), op_};
  }

  const float* rotated(Rows<const float> rows, int64_t row, int head, float* buffer) const {
    const float* rotation = op_.rotation ? op_.rotation[row] : nullptr;
    return prepare_head(rows[row] + head * op_.head_dim, op_.head_dim, Norm{}, rotation, buffer);
  }

  void round_keys(int head, int64_t index, const Member& member) const {
    constexpr int kRowsAhead = 12;
    const int dim = op_.head_dim;
    const KeyRun run = op_.key_runs[index];
    const Rows<float> keys{reinterpret_cast<float*>(member.scratch()), key_stride()};
    for (int key = 0; key < run.count; ++key) {
      prefetch(op_.key[run.first + std::min<int64_t>(key + kRowsAhead, run.count - 1)] + head * dim, dim);
      prefetch(op_.value[run.first + key] + head * dim, dim);
      const float* given = rotated(op_.key, run.first + key, head, keys[key]);
      for (int i = 0; i < dim; i += kLanes) store(keys[key] + i, load_some(given + i, dim - i));
    }
    block_at(head, index, member).set(keys, {op_.value[run.first] + head * dim, op_.value.stride}, run.count);
  }

  void attend(int head, int64_t index, const Member& member) const {
    const int dim = op_.head_dim;
    const QueryRun run = op_.query_runs[index];
    const int panel_count = ceil_div(run.count, kColumns);
    const auto queries_in = [&](int panel) { return std::min<int>(kColumns, run.count - panel * kColumns); };
    Carver memory(member.scratch());
    std::optional<QueryPanel<Format>> panels[kRunPanels];
    for (int i = 0; i < panel_count; ++i) {
      panels[i].emplace(memory, dim).start(queries_in(i), [&](int query, float* buffer) {
        return rotated(op_.query, run.first + i * kColumns + query, head, buffer);
      });
    }
    // A few at a time between the panels, it asks for this run's outputs and the next run's queries.
    const QueryRun next = op_.query_runs[(index + 1) % op_.query_run_count];
    const int rows_each = ceil_div(kRunQueries, panel_count * run.key_runs);
    int asked = 0;
    for (int64_t key_run = run.first_key_run; key_run < run.first_key_run + run.key_runs; ++key_run) {
      const KeyBlock<Format> block = block_at(head, key_run, member);
      for (int i = 0; i < panel_count; ++i) {
        for (const int end = asked + rows_each; asked < end; ++asked) {
          if (asked < run.count) prefetch(op_.output[run.first + asked] + head * dim, dim);
          if (asked < next.count) prefetch(op_.query[next.first + asked] + head * dim, dim);
        }
        panels[i]->attend(block, op_.key_runs[key_run].count);
      }
    }
    for (int i = 0; i < panel_count; ++i) {
      panels[i]->write(queries_in(i), {op_.output[run.first + i * kColumns] + head * dim, op_.output.stride});
    }
  }

  const AttentionOp& op_;
  const size_t block_bytes_;
};

}  // namespace foveal::FOVEAL_ISA
