// One head's keys and values for one key run of a tower's attention, rounded as left operands.
//
// A `Format` says how attention rounds. The tile sees only 32-bit words, eight of them to a chunk.
//   kPerWord                          the elements in a word: two int16, or four bytes
//   kCentresKeys                      whether a block's mean key stays in float32, as its mean value does
//   kPowers                           a polynomial for 2^x near 0, times the largest probability
//   round_key(x, dim, out)            into a row of a tile; it gives a `RoundedRow`
//   round_query(x, dim, out)          into contiguous chunks; it gives their scale
//   value_multiplier(peak, one_sign)  from a dimension's largest value, and its largest sum of one sign
//   value_start(row, chunks, sum)     from its rounded values, and their sum
//   stored(probabilities)             a word of them as the tile takes it
//   start_columns, multiply           as in winograd.h
#pragma once

#include "kernels/quantize.h"
#include "kernels/transpose.h"

namespace foveal::FOVEAL_ISA {

constexpr int kChunkWords = kChunk / 2;

struct RoundedRow {
  float scale;
  int32_t start;
};

template <class Format>
constexpr int chunks_of(int elements) {
  return ceil_div(elements, kChunkWords * Format::kPerWord);
}

// Each lane's word holds that lane of element(0), element(1) and so on, from its lowest bits up.
template <class Format, class Element>
inline Ints words_of(Element element) {
  constexpr int kBits = 32 / Format::kPerWord;
  Wrapping words = (Wrapping)element(0);
#pragma GCC unroll 4
  for (int i = 1; i < Format::kPerWord; ++i) words |= (Wrapping)element(i) << kBits * i;
  return (Ints)words;
}

// Rows in tiles, with a scale and a start for each.
struct LeftOperand {
  int16_t* values;
  float* scales;
  int32_t* starts;
  int chunks;

  LeftOperand(Carver& memory, int rows, int chunks)
      : values(memory.take<int16_t>(round_up(rows, kTileRows) * chunks * kChunk)),
        scales(memory.take<float>(round_up(rows, kLanes))),
        starts(memory.take<int32_t>(rows)),
        chunks(chunks) {}

  int16_t* at(int row) const {
    return values + row / kTileRows * chunks * kTileChunk + row % kTileRows * kChunk;
  }
};

template <class Format>
struct KeyBlock {
  const int dim;
  const LeftOperand keys;    // a row for each key
  const LeftOperand values;  // a row for each dimension
  float *const key_mean, *const value_mean;
  const size_t bytes;

  KeyBlock(Carver&& memory, const AttentionOp& op)
      : dim(op.head_dim),
        keys(memory, op.longest_key_run, chunks_of<Format>(dim)),
        values(memory, dim, chunks_of<Format>(op.longest_key_run)),
        key_mean(memory.take<float>(round_up(dim, kLanes))),
        value_mean(memory.take<float>(round_up(dim, kLanes))),
        bytes(memory.used()) {}

  // It may change `given_keys`, whose rows are padded to whole vectors.
  void set(Rows<float> given_keys, Rows<const float> given_values, int count) const {
    if constexpr (Format::kCentresKeys) centre_keys(given_keys, count);
    float fault = 0;  // NaN if a key is not finite, which the probabilities' integers would not show
    for (int key = 0; key < count; ++key) {
      const RoundedRow rounded = Format::round_key(given_keys[key], dim, keys.at(key));
      keys.scales[key] = rounded.scale;
      keys.starts[key] = rounded.start;
      fault += rounded.scale * 0;
    }
    for (int first = 0; first < dim; first += kLanes) set_values(given_values, count, first, fault);
  }

 private:
  static Floats centre(Floats* first, int64_t stride, int count) {
    Floats mean{};
    for (int key = 0; key < count; ++key) mean += first[key * stride];
    mean /= float(count);
    for (int key = 0; key < count; ++key) first[key * stride] -= mean;
    return mean;
  }

  void centre_keys(Rows<float> given, int count) const {
    for (int i = 0; i < dim; i += kLanes) {
      store(key_mean + i, centre(reinterpret_cast<Floats*>(given.data + i), given.stride / kLanes, count));
    }
  }

  // Of the dimensions from `first` on, one in each lane.
  void set_values(Rows<const float> given, int count, int first, float fault) const {
    constexpr int kSquareKeys = kLanes * Format::kPerWord;
    constexpr int kElementMask = (1 << 32 / Format::kPerWord) - 1;
    Floats column[kRunKeys];
    for (int key = 0; key < count; ++key) column[key] = load_some(given[key] + first, dim - first);
    std::fill(column + count, column + kRunKeys, Floats{});
    store(value_mean + first, centre(column, 1, count));

    Floats peak = splat(kTiny), total{}, magnitudes{};
    for (int key = 0; key < count; ++key) {
      peak = max(peak, abs(column[key]));
      total += column[key];
      magnitudes += abs(column[key]);
    }
    const Floats multiplier = Format::value_multiplier(peak, (magnitudes + abs(total)) * 0.5f);
    store(values.scales + first, 1.f / multiplier + magnitudes * 0.f + fault);

    const int rows = std::min(kLanes, dim - first), chunks = chunks_of<Format>(count);
    Wrapping sums{};
    for (int word = 0; word < chunks * kChunkWords; word += kLanes) {
      static_assert(kRunKeys % kSquareKeys == 0);
      Ints square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = words_of<Format>([&](int element) {
          const Ints rounded = to_ints(column[(word + i) * Format::kPerWord + element] * multiplier);
          sums += (Wrapping)rounded;
          return rounded & kElementMask;
        });
      }
      transpose(square);
      for (int row = 0; row < rows; ++row) set_words(values.at(first + row), word, chunks, square[row]);
    }
    for (int row = 0; row < rows; ++row) {
      values.starts[first + row] = Format::value_start(values.at(first + row), chunks, sums[row]);
    }
  }

  // A vector of a row's words is a part of one chunk, or several chunks.
  static void set_words(int16_t* row, int first, int chunks, const Ints& words) {
    constexpr int kPiece = std::min(kLanes, kChunkWords);
    for (int i = 0; i < kLanes && first + i < chunks * kChunkWords; i += kPiece) {
      int16_t* out = row + (first + i) / kChunkWords * kTileChunk + (first + i) % kChunkWords * 2;
      std::memcpy(out, reinterpret_cast<const char*>(&words) + 4 * i, 4 * kPiece);
    }
  }
};

}  // namespace foveal::FOVEAL_ISA
