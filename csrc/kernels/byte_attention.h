// A tower's attention with both products in 8 bits, for heads of up to kGroup dimensions.
//
// Queries and keys are rotated, as a linear layer's operands are. What a block's keys or values have in
// common would use up their 8 bits, so it stays in float32.
#pragma once

#include "kernels/byte_tile.h"
#include "kernels/rotate.h"
#include "kernels/tower_attention.h"

namespace foveal::FOVEAL_ISA {
namespace {

struct ByteFormat {
  static constexpr int kPerWord = 4;
  static constexpr bool kCentresKeys = true;
  // Good to 3e-3, which is under a step of the largest probability.
  static constexpr auto kPowers = scaled(std::array{0.33976603f, 0.66023397f, 1.f}, 255.f);

  static RoundedRow round_key(const float* x, int dim, int16_t* out) {
    const RoundedRow rounded = round_head(x, dim, out, kTileChunk, 0);
    return {rounded.scale / rotated_block<kChunkBytes>(dim), -kWeightOffset * rounded.start};
  }
  static float round_query(const float* x, int dim, int16_t* out) {
    return round_head(x, dim, out, kChunk, kWeightOffset).scale;
  }

  static Floats value_multiplier(Floats peak, Floats) { return 127.f / peak; }
  // Where the instruction takes signed weights, it gets each probability less 128.
  static int32_t value_start(const int16_t*, int, uint32_t sum) { return (128 - kWeightOffset) * sum; }
  static Ints stored(Ints probabilities) {
    return (Ints)((Bytes)probabilities + uint8_t{128 - kWeightOffset});
  }

  static void start_columns(Panel, int, int32_t*) {}
  template <class Finish>
  [[gnu::always_inline]] static void multiply_whole(const int16_t* left, int chunks, Panel right,
                                                    Starts starts, const Finish& finish) {
    multiply_rows<kTileRows, add_quad_products>(left, chunks, right, finish, starts.rows);
  }
  template <class Finish>
  static void multiply_low(int rows, const int16_t* left, int chunks, Panel right, const int32_t* starts,
                           const Finish& finish) {
    multiply_tile<kTileRows - 1, add_quad_products>(rows, left, chunks, right, finish, starts);
  }

 private:
  static constexpr int kChunkBytes = 2 * kChunk;

  // Its `start` is the sum of the rounded elements. `offset` is 0 or 128, which flips each byte's top bit.
  static RoundedRow round_head(const float* x, int dim, int16_t* out, int chunk_stride, int offset) {
    const int vectors = round_up(dim, kChunkBytes) / kLanes;
    Floats rotated[kGroup / kLanes];
    rotate<kChunkBytes>(x, dim, rotated);
    const float peak = peak_of(rotated, vectors);
    const bool usable = peak > kTiny && std::isfinite(peak);
    const float multiplier = usable ? 127 / peak : 0.f;
    Ints sums{};
    for (int i = 0; i < vectors; i += 2) {
      const Ints low = usable ? to_ints(rotated[i] * multiplier) : Ints{};
      const Ints high = usable ? to_ints(rotated[i + 1] * multiplier) : Ints{};
      const int at = i / 2 * kLanes;
      store_int16(out + at / kChunk * chunk_stride + at % kChunk,
                  ((low & 0xff) | high << 8) ^ (offset ? ~0x7f7f : 0));
      sums += low + high;
    }
    return {usable ? peak / 127 : peak * 0.f, int32_t(sum_lanes(to_floats(sums)))};
  }
};

// Short sums leave too few bits for attention.
template <class Format = ByteFormat>
constexpr auto byte_attention() -> decltype(ByteKernels::attention) {
  if constexpr (kShortSums) {
    return nullptr;
  } else {
    return [](const AttentionOp& op, Member& member) { TowerAttention<Format>(op).run(member); };
  }
}

}  // namespace
}  // namespace foveal::FOVEAL_ISA
