// Reading weights as the int16 that the matmul tile multiplies. `Packed` gives the layouts.
//
// Each form has a reader for one group of one panel, which provides:
//   reader(chunk)      that chunk of a right operand
//   ask_ahead(chunk)   prefetches a chunk's worth of what lies some way past it
//   after(chunks)      a Prefetcher for the next group
#pragma once

#include "kernels/tile.h"

namespace foveal::FOVEAL_ISA {

// Weights that are int16 already.
struct WidePanel : Panel {
  WidePanel(const Packed& weight, int64_t panel, int64_t group)
      : Panel{weight.panel_values(panel) + group * kGroup * kColumns} {}

  [[gnu::always_inline]] void ask_ahead(int chunk) const {
    prefetch_ahead<kChunk * kColumns * 2>((*this)(chunk).low);
  }
  Prefetcher after(int chunks) const { return {(*this)(chunks).low, kGroup * kColumns * 2}; }
};

// The signed field number `index` of each word, counted from the lowest bits.
template <int Bits>
inline Shorts field(Words words, int index) {
  return (Shorts)(words << (16 - Bits * (index + 1))) >> (16 - Bits);
}

// One chunk of a narrow panel, widened in registers.
template <int Bits>
struct NarrowStrips {
  static constexpr int kPairsInWord = 8 / Bits;
  const int16_t *codes, *gains;
  Shorts low_multipliers, high_multipliers;

  PairWeights operator[](int pair) const {
    const Words words = load<Words>(codes + pair / kPairsInWord * kColumns);
    const int first = pair % kPairsInWord * 2;
    Shorts low = field<Bits>(words, first) * low_multipliers;
    Shorts high = field<Bits>(words, first + 1) * high_multipliers;
    if constexpr (Bits == 4) {
      const Shorts gain = (Shorts)((Ints{} + load<int32_t>(gains + 2 * pair)));
      low *= gain;
      high *= gain;
    }
    return {(Ints)low, (Ints)high};
  }
};

// The chunks of one group of a narrow panel.
template <int Bits>
class NarrowPanel {
 public:
  NarrowPanel(const Packed& weight, int64_t panel, int64_t group)
      : spans_(weight.span_values(panel, group * kGroup)),
        gains_(Bits == 4 ? weight.band_gains(panel * kColumns) + group * kGroup : nullptr) {}

  NarrowStrips<Bits> operator()(unsigned chunk) const {
    const int16_t* span = spans_ + chunk / kChunksInSpan * span_lines(Bits) * kColumns;
    const int16_t* codes = span + kColumns + chunk % kChunksInSpan * kChunkWords;
    const Words multipliers = load<Words>(span);
    return {codes, Bits == 4 ? gains_ + chunk * kChunk : nullptr, field<8>(multipliers, 0),
            field<8>(multipliers, 1)};
  }

  [[gnu::always_inline]] void ask_ahead(unsigned chunk) const {
    constexpr int kWords = span_lines(Bits) * kColumns / kChunksInSpan;
    prefetch_ahead<2 * kWords>(spans_ + chunk * kWords);
  }

  Prefetcher after(int chunks) const {
    constexpr int kSpanWords = span_lines(Bits) * kColumns;
    return {spans_ + ceil_div(chunks, kChunksInSpan) * kSpanWords, 2 * kSpanWords * kGroup / kSpan};
  }

 private:
  static constexpr int kChunksInSpan = kSpan / kChunk, kChunkWords = kChunk * kColumns * Bits / 16;
  const int16_t *spans_, *gains_;
};

// One chunk of a coded panel, widened in registers. A code stands at the top of its word, as a fraction.
template <int Bits, bool HasOffsets>
struct CodedStrips {
  const int16_t* lines;             // the block's, were this its first chunk
  Ints multipliers[2], offsets[2];  // for each half of the columns

  [[gnu::always_inline]] PairWeights operator[](int pair) const {
    const auto part = [&](CodePiece piece) {
      const Words shifted = load<Words>(lines + piece.line * kColumns) << piece.shift;
      return piece.shift == 16 - Bits ? shifted : shifted & piece.mask;
    };
    const auto widened = [&](int half) {
      const auto [high, low] = code_pieces(Bits, 2 * pair + half);
      const Words code = low.mask ? part(high) | part(low) : part(high);
      const Words scaled = (Words)multiply_fractions((Ints)code, multipliers[half]);
      return (Ints)(HasOffsets ? scaled + (Words)offsets[half] : scaled);
    };
    return {widened(0), widened(1)};
  }
};

// The chunks of one group of a coded panel.
template <int Bits, bool HasOffsets>
class CodedPanel {
 public:
  CodedPanel(const Packed& weight, int64_t panel, int64_t group)
      : blocks_(weight.block_values(panel, group * kGroup)) {}

  CodedStrips<Bits, HasOffsets> operator()(unsigned chunk) const {
    constexpr int kChunkWords = kChunk * kColumns * Bits / 16;
    const int16_t* block = blocks_ + chunk / 2 * block_lines(Bits) * kColumns;
    const auto word = [&](int half, int index) {
      const Wrapping own = load<Wrapping>(block + half * kColumns) >> 16 * index & 0xffff;
      return (Ints)(own | own << 16);
    };
    const int multiplier = HasOffsets ? 0 : chunk % 2;
    return {block + chunk % 2 * kChunkWords,
            {word(0, multiplier), word(1, multiplier)},
            {word(0, 1), word(1, 1)}};
  }

  [[gnu::always_inline]] void ask_ahead(unsigned chunk) const {
    prefetch_ahead<kBlockWords>(blocks_ + chunk * kBlockWords / 2);
  }

  Prefetcher after(int chunks) const {
    return {blocks_ + ceil_div(chunks, 2) * kBlockWords, 2 * kBlockWords * kGroup / kCodeBlock};
  }

 private:
  static constexpr int kBlockWords = block_lines(Bits) * kColumns;
  const int16_t* blocks_;
};

// One chunk of a panel in planes, widened in registers. Without the low plane, each weight is the middle of
// what it could be.
template <bool HasLow>
struct PlanarStrips {
  const int16_t *high, *low;

  [[gnu::always_inline]] PairWeights operator[](int pair) const {
    const Words highs = load<Words>(high + pair * kColumns);
    const auto widened = [&](int half) {
      const Words top = (Words)((Shorts)(half ? highs : highs << 8) >> 4) & 0xfff0;
      if constexpr (!HasLow) return (Ints)(top | kCoarseError);
      return (Ints)(top | (load<Words>(low + pair / 2 * kColumns) >> (8 * (pair % 2) + 4 * half) & 0xf));
    };
    return {widened(0), widened(1)};
  }
};

// The chunks of one group of a panel in planes.
template <bool HasLow>
class PlanarPanel {
 public:
  PlanarPanel(const Packed& weight, int64_t panel, int64_t group)
      : high_(weight.high_plane(panel, group)), low_(weight.low_plane(panel, group)) {}

  PlanarStrips<HasLow> operator()(unsigned chunk) const {
    return {high_ + chunk * kHighBytes / 2, low_ + chunk * kHighBytes / 4};
  }

  [[gnu::always_inline]] void ask_ahead(unsigned chunk) const {
    prefetch_ahead<kHighBytes>((*this)(chunk).high);
    if constexpr (HasLow) prefetch_ahead<kHighBytes / 2>((*this)(chunk).low);
  }

  Prefetcher after(int chunks) const {
    const PlanarStrips<HasLow> next = (*this)(round_up(chunks, kSpan / kChunk));
    return {next.high, kGroup * kColumns, next.low, HasLow ? kGroup * kColumns / 2 : 0};
  }

 private:
  static constexpr int kHighBytes = kChunk * kColumns;  // of a chunk
  const int16_t *high_, *low_;
};

// Writes the first chunks as a `Panel` reads them. It takes a copy, which the stores cannot alias.
template <class Narrow>
void widen(const Narrow panel, int chunks, int16_t* out) {
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const auto strips = panel(chunk);
#pragma GCC unroll 8
    for (int pair = 0; pair < kChunk / 2; ++pair, out += 2 * kColumns) {
      const PairWeights weights = strips[pair];
      store(out, weights.low);
      store(out + kColumns, weights.high);
    }
  }
}

}  // namespace foveal::FOVEAL_ISA
