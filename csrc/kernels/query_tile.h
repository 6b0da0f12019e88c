// Attention for one tile of queries, a block of keys at a time, with both products in int16.
//
// A block of keys provides, for its panels of kColumns keys and of kColumns value dimensions:
//   keys(panel), values(panel)    right operands for the tile
//   key_scales(key)               the scales of a vector of keys
//   value_scales(dimension)       the scales of a vector of value dimensions
//   weigh(key, p, left, spread)   folds per-key scales into probabilities, and measures their spread
//   multiplier(spread)            the largest factor at which the probabilities cannot overflow the sums
#pragma once

#include <limits>

#include "kernels/quantize.h"

namespace foveal::FOVEAL_ISA {

static_assert(kTileRows <= kLanes, "a tile keeps one number a row in the lanes of one vector");

struct Spread {
  Floats peak{}, total{};
};

class alignas(64) QueryTile {
 public:
  void reset(int rows, int dim) {
    rows_ = rows;
    dim_ = dim;
    padded_dim_ = round_up(dim, kColumns);
    max_ = splat(std::numeric_limits<float>::lowest());
    sum_ = Floats{};
    std::fill_n(output_, rows * padded_dim_, 0.f);
  }

  int rows() const { return rows_; }

  void set_query(int row, const float* query) {
    // Scores are kept in units of log 2, for exp2.
    const float scale = quantize(query, dim_, queries_ + row * kChunk, kTileChunk);
    query_scales_[row] = scale * (kLog2E / std::sqrt(static_cast<float>(dim_)));
  }

  // Row r attends to the first visible[r] keys of the block. The last row sees the most.
  template <class Block>
  void attend(const Block& block, const int* visible) {
    alignas(64) float scores[kTileRows][kGroup];
    alignas(64) int16_t weights[kGroup * kTileRows];
    const int keys = visible[rows_ - 1];
    score(block, keys, scores);

    // Three loops, so that one row's reductions overlap with the next row's work.
    alignas(64) float peaks[kLanes] = {}, sums[kLanes] = {}, multipliers[kLanes] = {};
    for (int row = 0; row < rows_; ++row) peaks[row] = peak(scores[row], visible[row]);
    for (int row = 0; row < rows_; ++row) {
      Floats sum{};
      Spread spread;
      for (int key = 0; key < visible[row]; key += kLanes) {
        const Floats p = exp2(load(scores[row] + key) - peaks[row]);
        sum += p;
        store(scores[row] + key, block.weigh(key, p, visible[row] - key, spread));
      }
      sums[row] = sum_lanes(sum);
      multipliers[row] = visible[row] ? block.multiplier(spread) : 1.f;
    }
    for (int row = 0; row < rows_; ++row) {
      for (int key = 0; key < round_up(keys, kChunk); key += kLanes) {
        const Floats p = key < visible[row] ? load(scores[row] + key) * multipliers[row] : Floats{};
        store_int16(weights + key / kChunk * kTileChunk + row * kChunk + key % kChunk, to_ints(p));
      }
    }

    // The block was scaled to its own peak; bring it and the earlier blocks to their common one.
    const Floats top = max(max_, load(peaks)), old_share = exp2(max_ - top), share = exp2(load(peaks) - top);
    sum_ = fma(load(sums), share, sum_ * old_share);
    max_ = top;
    alignas(64) float old_scales[kLanes], scales[kLanes];
    store(old_scales, old_share);
    store(scales, share / load(multipliers));
    accumulate(block, keys, weights, old_scales, scales);
  }

  void write(int row, float* out) const {
    const float inverse = 1.f / sum_[row];
    for (int i = 0; i < dim_; i += kLanes) {
      store_some(out + i, load(output_ + row * padded_dim_ + i) * inverse, dim_ - i);
    }
  }

 private:
  template <class Block>
  void score(const Block& block, int keys, float (*scores)[kGroup]) const {
    for (int first = 0; first < keys; first += kColumns) {
      const float *low_scales = block.key_scales(first), *high_scales = block.key_scales(first + kLanes);
      const float* scales = query_scales_;
      multiply_tile(rows_, queries_, ceil_div(dim_, kChunk), block.keys(first / kColumns),
                    [=](int row, Floats low, Floats high) {
                      const Floats scale = splat(scales[row]);
                      store(scores[row] + first, low * load(low_scales) * scale);
                      store(scores[row] + first + kLanes, high * load(high_scales) * scale);
                    });
    }
  }

  // The largest visible score. Hides the rest of the last vector, which may hold anything.
  static float peak(float* scores, int visible) {
    const Floats hidden = splat(std::numeric_limits<float>::lowest());
    if (const int tail = visible % kLanes) {
      float* last = scores + visible - tail;
      store(last, keep_first(load(last), tail, hidden));
    }
    Floats peaks = hidden;
    for (int key = 0; key < visible; key += kLanes) peaks = max(peaks, load(scores + key));
    return max_lane(peaks);
  }

  template <class Block>
  void accumulate(const Block& block, int keys, const int16_t* weights, const float* old_scales,
                  const float* scales) {
    for (int first = 0; first < padded_dim_; first += kColumns) {
      const float* value_scales = block.value_scales(first);
      float* output = output_ + first;
      const int stride = padded_dim_;
      multiply_tile(rows_, weights, ceil_div(keys, kChunk), block.values(first / kColumns),
                    [=](int row, Floats low, Floats high) {
                      float* out = output + row * stride;
                      const Floats scale = splat(scales[row]), old = splat(old_scales[row]);
                      store(out, fma(low * load(value_scales), scale, load(out) * old));
                      store(out + kLanes,
                            fma(high * load(value_scales + kLanes), scale, load(out + kLanes) * old));
                    });
    }
  }

  Floats max_, sum_;                          // a lane for each row
  float output_[kTileRows * kMaxHeadDim];     // [rows, padded_dim]
  int16_t queries_[kTileRows * kMaxHeadDim];  // a left operand
  float query_scales_[kTileRows];
  int rows_, dim_, padded_dim_;
};

}  // namespace foveal::FOVEAL_ISA
