// A tower's attention with both products in int16.
#include "kernels/table.h"
#include "kernels/tower_attention.h"

namespace foveal::FOVEAL_ISA {
namespace {

struct ShortFormat {
  static constexpr int kPerWord = 2;
  static constexpr bool kCentresKeys = false;
  // Good to 1e-4, which is about what rounding a typical probability costs.
  static constexpr auto kPowers = scaled(std::array{0.07826797f, 0.22630768f, 0.69542435f, 1.f}, kMaxSummand);

  static RoundedRow round_key(const float* x, int dim, int16_t* out) {
    const float scale = quantize(x, dim, out, kTileChunk);
    return {scale, start_of(out, ceil_div(dim, kChunk), kTileChunk)};
  }
  static float round_query(const float* x, int dim, int16_t* out) { return quantize(x, dim, out, kChunk); }

  // Probabilities are never negative, so the values of one sign bound a sum:
  // 16,383 * (131,000 + 64 from rounding) < 2^31.
  static Floats value_multiplier(Floats peak, Floats one_sign) {
    return 1.f / max(peak / kMaxSummand, one_sign / 131000.f);
  }
  static int32_t value_start(const int16_t* row, int chunks, uint32_t) {
    return start_of(row, chunks, kTileChunk);
  }
  static Ints stored(Ints probabilities) { return probabilities; }

  static void start_columns(Panel right, int chunks, int32_t* starts) {
    FOVEAL_ISA::start_columns(right, chunks, starts);
  }
  template <class Finish>
  [[gnu::always_inline]] static void multiply_whole(const int16_t* left, int chunks, Panel right,
                                                    Starts starts, const Finish& finish) {
    if constexpr (kWinograd) {
      multiply_crossed(left, chunks, right, starts, finish);
    } else {
      multiply_rows<kTileRows, add_pair_products>(left, chunks, right, finish, nullptr);
    }
  }
  template <class Finish>
  static void multiply_low(int rows, const int16_t* left, int chunks, Panel right, const int32_t*,
                           const Finish& finish) {
    multiply_tile<kTileRows - 1>(rows, left, chunks, right, finish);
  }
};

}  // namespace

// Bytes need no more.
ScratchSize attention_scratch(const AttentionOp& op) { return TowerAttention<ShortFormat>(op).scratch(); }

void attention(const AttentionOp& op, Member& member) { TowerAttention<ShortFormat>(op).run(member); }

}  // namespace foveal::FOVEAL_ISA
