// One head's keys and values in the pages of the KV cache, as right operands.
//
// Each cached key and value has its own scale, and blocks start at fixed places in the sequence, so a
// token's result does not depend on the chunk that it came in.
#pragma once

#include "kernels/quantize.h"

namespace foveal::FOVEAL_ISA {

constexpr int kBlockPages = kRunKeys / kPageTokens;
static_assert(kPageTokens == kChunk, "a page of values is one chunk of a right operand");

// One head's part of a page.
struct PageLayout {
  int key_dim, value_dim;
  explicit PageLayout(int dim) : key_dim(round_up(dim, kChunk)), value_dim(round_up(dim, kColumns)) {}

  float* key_scales(std::byte* page) const { return reinterpret_cast<float*>(page); }
  float* value_scales(std::byte* page) const { return key_scales(page) + kPageTokens; }
  int16_t* keys(std::byte* page) const {  // [key_dim / 2, tokens, 2]
    return reinterpret_cast<int16_t*>(value_scales(page) + kPageTokens);
  }
  int16_t* values(std::byte* page) const {  // [tokens / 2, value_dim, 2]
    return keys(page) + kPageTokens * key_dim;
  }
  int64_t bytes() const {
    return kPageTokens * (2 * sizeof(float) + (key_dim + value_dim) * sizeof(int16_t));
  }
};

// kRunKeys neighbouring tokens.
struct PageBlock {
  PageLayout layout;
  std::byte* pages[kBlockPages];  // past the sequence's end, its last page again
  bool has_starts = false;
  alignas(64) int32_t key_starts[kRunKeys], value_starts[kMaxHeadDim];

  explicit PageBlock(PageLayout layout) : layout(layout) {}

  auto keys(int panel) const {
    const auto strip = [&](int key) { return layout.keys(pages[key / kPageTokens]) + key % kPageTokens * 2; };
    return [low = strip(panel * kColumns), high = strip(panel * kColumns + kLanes)](int chunk) {
      const int offset = chunk * kChunk * kPageTokens;
      return Strips{low + offset, high + offset, 2 * kPageTokens};
    };
  }
  auto values(int panel) const {
    return [this, panel](int chunk) {
      const int16_t* low = layout.values(pages[chunk]) + panel * kColumns * 2;
      return Strips{low, low + 2 * kLanes, 2 * layout.value_dim};
    };
  }
  Floats key_scales(int key) const {
    return load(layout.key_scales(pages[key / kPageTokens]) + key % kPageTokens);
  }
  Floats value_scales(int key) const {
    return load(layout.value_scales(pages[key / kPageTokens]) + key % kPageTokens);
  }

  // Lets Winograd's tile read the block. Every token must have been written, or a sum of two could overflow.
  void compute_starts() {
    for (int first = 0; first < kRunKeys; first += kColumns) {
      start_columns(keys(first / kColumns), layout.key_dim / kChunk, key_starts + first);
    }
    for (int first = 0; first < layout.value_dim; first += kColumns) {
      start_columns(values(first / kColumns), kBlockPages, value_starts + first);
    }
    has_starts = true;
  }
};

}  // namespace foveal::FOVEAL_ISA
