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
#include <new>

#include "kernels/quantize.h"

namespace foveal::FOVEAL_ISA {

constexpr int kRowLanes = round_up(kTileRows, kLanes);  // one number a row, in whole vectors

struct Spread {
  Floats peak{}, total{};
};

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
  }

  template <class Block>
  void attend(const Block& block, const Visible& visible) {
    alignas(64) int16_t weights[kGroup * kTileRows];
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

  template <class Block>
  void write_part(const Block& block, const Visible& visible, std::byte* part) const {
    alignas(64) int16_t weights[kGroup * kTileRows];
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
  // What the earlier blocks and the new one each count for in a row.
  struct alignas(64) Shares {
    float earlier[kRowLanes], block[kRowLanes];
    void add(int row, Floats x, float* out) const {
      store(out, fma(x, splat(block[row]), load(out) * earlier[row]));
    }
  };

  // Fills `weights`, a left operand, with the rounded probabilities.
  template <class Block>
  Softmax weigh(const Block& block, const Visible& visible, int16_t* weights) const {
    alignas(64) float scores[kTileRows][kGroup];
    const int keys = visible.keys;
    score(block, keys, scores);

    // Three loops, so that one row's reductions overlap with the next row's work.
    Softmax softmax;
    auto& [peaks, sums, multipliers] = softmax;
    for (int row = 0; row < rows_; ++row)
      peaks[row] = peak(scores[row], visible.first[row], visible.end[row]);
    for (int row = 0; row < rows_; ++row) {
      Floats sum{};
      Spread spread;
      for (int key = 0; key < visible.end[row]; key += kLanes) {
        const Floats p = exp2(load(scores[row] + key) - peaks[row]);
        sum += p;
        store(scores[row] + key, block.weigh(key, p, visible.end[row] - key, spread));
      }
      sums[row] = sum_lanes(sum);
      multipliers[row] = visible.end[row] ? block.multiplier(spread) : 1.f;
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
  template <class Block, class Take>
  void mix(const Block& block, const Visible& visible, const int16_t* weights, Take take) const {
    for (int first = 0; first < padded_dim_; first += kColumns) {
      const float* value_scales = block.value_scales(first);
      multiply_tile(rows_, weights, ceil_div(visible.keys, kChunk), block.values(first / kColumns),
                    [=](int row, Floats low, Floats high) {
                      take(row, first, low * load(value_scales));
                      take(row, first + kLanes, high * load(value_scales + kLanes));
                    });
    }
  }

  float max_[kRowLanes], sum_[kRowLanes];
  alignas(64) float output_[kTileRows * kMaxHeadDim];  // [rows, padded_dim]
  int16_t queries_[kTileRows * kMaxHeadDim];           // a left operand
  float query_scales_[kTileRows];
  int rows_, dim_, padded_dim_;
};

}  // namespace foveal::FOVEAL_ISA
