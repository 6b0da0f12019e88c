// Rounding floats to int16 such that no dot product can leave int32.
//
// By Cauchy-Schwarz every partial sum of a.b is at most |a||b|. Rounding lengthens a head of 512 by at
// most 12, and (46,300 + 12)^2 < 2^31.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/tile.h"

namespace foveal::FOVEAL_ISA {

constexpr float kMaxNorm = 46300.f;
constexpr float kMaxElement = 32767.f;
constexpr float kTiny = 1e-30f;  // smaller groups count as zero, as their multiplier would overflow

// Rounds x[0..count), count <= kMaxHeadDim, into chunks that lie `chunk_stride` apart, padding the last with
// zeros. Returns the scale that restores it: 0 for zeros, and NaN if an element is not finite.
inline float quantize(const float* x, int count, int16_t* out, int chunk_stride, float limit = kMaxElement) {
  Floats peaks{}, squares{};
  for (int i = 0; i < count; i += kLanes) peaks = max(peaks, abs(load_some(x + i, count - i)));
  const float peak = max_lane(peaks), inverse = peak > kTiny ? 1.f / peak : 0.f;
  for (int i = 0; i < count; i += kLanes) {
    const Floats unit = load_some(x + i, count - i) * inverse;  // so that squares cannot overflow
    squares = fma(unit, unit, squares);
  }
  const float length = std::sqrt(sum_lanes(squares));
  const bool usable = length > 0;
  const float multiplier = usable ? inverse * std::min(limit, kMaxNorm / length) : 0.f;
  for (int i = 0; i < round_up(count, kChunk); i += kLanes) {
    const Floats scaled = usable && i < count ? load_some(x + i, count - i) * multiplier : Floats{};
    store_int16(out + i / kChunk * chunk_stride + i % kChunk, to_ints(scaled));
  }
  return usable ? 1.f / multiplier : length;
}

// The same, into one column of a matrix that is laid out [pairs, columns, 2].
inline float quantize_column(const float* x, int count, int16_t* column, int columns) {
  int16_t rounded[kMaxHeadDim];
  const float scale = quantize(x, count, rounded, kChunk);
  for (int i = 0; i < round_up(count, kChunk); i += 2) std::memcpy(column + i * columns, rounded + i, 4);
  return scale;
}

}  // namespace foveal::FOVEAL_ISA
