// Attention for one tile of queries over the KV cache, a block of keys at a time, with both products in
// int16.
#pragma once

#include <limits>
#include <new>

#include "kernels/page_block.h"

namespace foveal::FOVEAL_ISA {

constexpr int kRowLanes = round_up(kTileRows, kLanes);  // one number a row, in whole vectors

// No norm down a column of values is known when they are cached, so the sums are bounded by
// max|value| * sum(weights) instead: 16,383 * (131,000 + 64 from rounding) < 2^31.
constexpr float kMaxWeightSum = 131000.f;

// Each row's softmax over one block alone, and the factor at which its probabilities were rounded.
struct alignas(64) Softmax {
  float peaks[kRowLanes] = {}, sums[kRowLanes] = {}, multipliers[kRowLanes] = {};
};

// Row r attends to the keys of a block from first[r] up to end[r]. Both are 0 where it sees none.
struct Visible {
  int first[kTileRows] = {}, end[kTileRows] = {};
  int keys = 0;  // the largest end
};

class alignas(64) QueryTile {
 public:
  void reset(int rows, int dim) {
    rows_ = rows;
    dim_ = dim;
    padded_dim_ = round_up(dim, kColumns);
    std::fill_n(max_, kRowLanes, std::numeric_limits<float>::lowest());
    std::fill_n(sum_, kRowLanes, 0.f);
    std::fill_n(output_, rows * padded_dim_, 0.f);
  }

  int rows() const { return rows_; }

  void set_query(int row, const float* query) {
    // Scores are kept in units of log 2, for exp2.
    const float scale = quantize(query, dim_, queries_ + row * kChunk, kTileChunk);
    query_scales_[row] = scale * (kLog2E / std::sqrt(static_cast<float>(dim_)));
    query_starts_[row] = start_of(queries_ + row * kChunk, ceil_div(dim_, kChunk), kTileChunk);
  }

  void attend(const PageBlock& block, const Visible& visible) {
    alignas(64) int16_t weights[kRunKeys * kTileRows];
    const Shares shares = merge(weigh(block, visible, weights));
    mix(block, visible, weights, [&shares, output = output_, stride = padded_dim_](int row, int i, Floats x) {
      shares.add(row, x, output + row * stride + i);
    });
  }

  // `attend` in two halves that give the same bits. The first needs no earlier block, so any thread can
  // write a block's part; the second must then take the parts in order.
  static size_t part_bytes(int rows, int dim) {
    return sizeof(Softmax) + round_up(rows * round_up(dim, kColumns) * sizeof(float), 64);
  }

  void write_part(const PageBlock& block, const Visible& visible, std::byte* part) const {
    alignas(64) int16_t weights[kRunKeys * kTileRows];
    new (part) Softmax(weigh(block, visible, weights));
    float* mixed = reinterpret_cast<float*>(part + sizeof(Softmax));  // [rows, padded_dim]
    mix(block, visible, weights,
        [mixed, stride = padded_dim_](int row, int i, Floats x) { store(mixed + row * stride + i, x); });
  }

  void add_part(const std::byte* part) {
    const Shares shares = merge(*reinterpret_cast<const Softmax*>(part));
    const float* mixed = reinterpret_cast<const float*>(part + sizeof(Softmax));
    for (int row = 0; row < rows_; ++row) {
      for (int i = row * padded_dim_; i < (row + 1) * padded_dim_; i += kLanes) {
        shares.add(row, load(mixed + i), output_ + i);
      }
    }
  }

  void write(int row, float* out) const {
    const float inverse = 1.f / sum_[row];
    for (int i = 0; i < dim_; i += kLanes) {
      store_some(out + i, load(output_ + row * padded_dim_ + i) * inverse, dim_ - i);
    }
  }

 private:
  // 2^x for x in 0..1, to a relative 4e-6.
  static constexpr std::array kPowers{0.01355575f, 0.05203237f, 0.24137976f, 0.69303212f, 1.f};

  // What the earlier blocks and the new one each count for in a row.
  struct alignas(64) Shares {
    float earlier[kRowLanes], block[kRowLanes];
    void add(int row, Floats x, float* out) const {
      store(out, fma(x, splat(block[row]), load(out) * earlier[row]));
    }
  };

  // Fills `weights`, a left operand, with the rounded probabilities.
  Softmax weigh(const PageBlock& block, const Visible& visible, int16_t* weights) const {
    alignas(64) float scores[kTileRows][kRunKeys];
    const int keys = visible.keys;
    score(block, keys, scores);

    // Three loops, so that one row's reductions overlap with the next row's work.
    Softmax softmax;
    auto& [peaks, sums, multipliers] = softmax;
    for (int row = 0; row < rows_; ++row)
      peaks[row] = peak(scores[row], visible.first[row], visible.end[row]);
    for (int row = 0; row < rows_; ++row) {
      // Each value's scale is folded into its probability.
      Floats sum{}, largest{}, total{};
      for (int key = 0; key < visible.end[row]; key += kLanes) {
        const Floats p = rough_exp2(load(scores[row] + key) - peaks[row], kPowers);
        Floats weight = p * block.value_scales(key);
        if (visible.end[row] - key < kLanes) weight = keep_first(weight, visible.end[row] - key, Floats{});
        store(scores[row] + key, weight);
        sum += p;
        largest = max(largest, weight);
        total += weight;
      }
      sums[row] = sum_lanes(sum);
      // In this order std::max passes a NaN on.
      const float step =
          std::max(sum_lanes(total) / kMaxWeightSum, std::max(max_lane(largest), kTiny) / kMaxSummand);
      multipliers[row] = visible.end[row] ? 1.f / step : 1.f;
    }
    for (int row = 0; row < rows_; ++row) {
      for (int key = 0; key < round_up(keys, kChunk); key += kLanes) {
        const Floats p = key < visible.end[row] ? load(scores[row] + key) * multipliers[row] : Floats{};
        store_int16(weights + key / kChunk * kTileChunk + row * kChunk + key % kChunk, to_ints(p));
      }
    }
    return softmax;
  }

  // The block was scaled to its own peak; bring it and the earlier blocks to their common one.
  Shares merge(const Softmax& block) {
    Shares shares;
    for (int row = 0; row < rows_; row += kLanes) {
      const Floats old_peaks = load(max_ + row), peaks = load(block.peaks + row), top = max(old_peaks, peaks);
      const Floats old_share = exp2(old_peaks - top), share = exp2(peaks - top);
      store(sum_ + row, fma(load(block.sums + row), share, load(sum_ + row) * old_share));
      store(max_ + row, top);
      store(shares.earlier + row, old_share);
      store(shares.block + row, share / load(block.multipliers + row));
    }
    return shares;
  }

  void score(const PageBlock& block, int keys, float (*scores)[kRunKeys]) const {
    for (int first = 0; first < keys; first += kColumns) {
      const Floats low_scales = block.key_scales(first), high_scales = block.key_scales(first + kLanes);
      const Starts starts{query_starts_, block.has_starts ? block.key_starts + first : nullptr};
      const float* scales = query_scales_;
      multiply_tile(rows_, queries_, ceil_div(dim_, kChunk), block.keys(first / kColumns), starts,
                    [=](int row, Floats low, Floats high) {
                      const Floats scale = splat(scales[row]);
                      store(scores[row] + first, low * low_scales * scale);
                      store(scores[row] + first + kLanes, high * high_scales * scale);
                    });
    }
  }

  // The largest visible score. Hides those before, and the rest of the last vector, which may hold anything.
  static float peak(float* scores, int first, int visible) {
    std::fill_n(scores, first, std::numeric_limits<float>::lowest());
    const Floats hidden = splat(std::numeric_limits<float>::lowest());
    if (const int tail = visible % kLanes) {
      float* last = scores + visible - tail;
      store(last, keep_first(load(last), tail, hidden));
    }
    Floats peaks = hidden;
    for (int key = 0; key < visible; key += kLanes) peaks = max(peaks, load(scores + key));
    return max_lane(peaks);
  }

  // Calls take(row, first dimension, vector) with the weighted sums of the block's values.
  template <class Take>
  void mix(const PageBlock& block, const Visible& visible, const int16_t* weights, Take take) const {
    const int chunks = ceil_div(visible.keys, kChunk);
    const bool has_starts = block.has_starts && chunks == kBlockPages;
    int32_t row_starts[kTileRows];
    for (int row = 0; has_starts && row < rows_; ++row) {
      row_starts[row] = start_of(weights + row * kChunk, chunks, kTileChunk);
    }
    for (int first = 0; first < padded_dim_; first += kColumns) {
      const Starts starts{row_starts, has_starts ? block.value_starts + first : nullptr};
      multiply_tile(rows_, weights, chunks, block.values(first / kColumns), starts,
                    [=](int row, Floats low, Floats high) {
                      take(row, first, low);
                      take(row, first + kLanes, high);
                    });
    }
  }

  float max_[kRowLanes], sum_[kRowLanes];
  alignas(64) float output_[kTileRows * kMaxHeadDim];  // [rows, padded_dim]
  int16_t queries_[kTileRows * kMaxHeadDim];           // a left operand
  float query_scales_[kTileRows];
  int32_t query_starts_[kTileRows];
  int rows_, dim_, padded_dim_;
};

}  // namespace foveal::FOVEAL_ISA
