// Rounding floats to int16 such that no dot product can leave int32.
//
// By Cauchy-Schwarz every partial sum of a.b is at most |a||b|. Rounding lengthens a head of 512 by at
// most 12, and (46,300 + 12)^2 < 2^31.
#pragma once

#include "kernels/winograd.h"

namespace foveal::FOVEAL_ISA {

constexpr float kMaxNorm = 46300.f;
constexpr float kMaxElement = 32767.f;
constexpr float kTiny = 1e-30f;  // smaller groups count as zero, as their multiplier would overflow

struct Size {
  float peak, length;
};

// Of x[0..count) times `factor`. Two chains of each kind hide the latency of their steps.
inline Size size_of(const float* x, int count, float factor) {
  Floats peaks[2] = {}, squares[2] = {};
  const auto add = [&](int chain, Floats given) {
    peaks[chain] = max(peaks[chain], abs(given));
    squares[chain] = fma(given * factor, given * factor, squares[chain]);
  };
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    add(0, load(x + i));
    add(1, load(x + i + kLanes));
  }
  for (; i < count; i += kLanes) add(0, load_some(x + i, count - i));
  return {max_lane(max(peaks[0], peaks[1])) * factor, std::sqrt(sum_lanes(squares[0] + squares[1]))};
}

// The largest factor that keeps the elements within `limit`, and their norm within kMaxNorm. It is 0 for
// zeros, and NaN if an element is not finite.
inline float multiplier_of(const float* x, int count, float limit) {
  float factor = 1.f;
  Size size = size_of(x, count, factor);
  if (!(size.peak > 1e-15f && size.peak < 1e15f)) [[unlikely]] {  // the squares may have left float's range
    factor = size.peak > kTiny ? 1.f / size.peak : 0.f;
    size = size_of(x, count, factor);
    if (size.length == 0) return 0;
  }
  return factor / std::max(size.length / kMaxNorm, size.peak / limit);  // in this order it passes a NaN on
}

// Rounds x[0..count), count <= kMaxHeadDim, into chunks that lie `chunk_stride` apart, padding the last with
// zeros. Returns the scale that restores it: 0 for zeros, and NaN if an element is not finite.
inline float round_chunks(const float* x, int count, float multiplier, int16_t* out, int chunk_stride) {
  const bool usable = multiplier > 0;
  int first = 0;
  for (; usable && first + kChunk <= count; first += kChunk, out += chunk_stride) {
    for (int i = 0; i < kChunk; i += kLanes) store_int16(out + i, to_ints(load(x + first + i) * multiplier));
  }
  for (; first < count; first += kChunk, out += chunk_stride) {
    for (int i = 0; i < kChunk; i += kLanes) {
      const int left = count - first - i;
      store_int16(out + i,
                  usable && left > 0 ? to_ints(load_some(x + first + i, left) * multiplier) : Ints{});
    }
  }
  return usable ? 1.f / multiplier : multiplier;
}

inline float quantize(const float* x, int count, int16_t* out, int chunk_stride, float limit = kMaxSummand) {
  return round_chunks(x, count, multiplier_of(x, count, limit), out, chunk_stride);
}

// Copies contiguous chunks into one column of a matrix that is laid out [pairs, columns, 2].
inline void set_column(const int16_t* values, int count, int16_t* column, int columns) {
  for (int i = 0; i < round_up(count, kChunk); i += 2) std::memcpy(column + i * columns, values + i, 4);
}

inline float quantize_column(const float* x, int count, int16_t* column, int columns,
                             float limit = kMaxSummand) {
  int16_t rounded[kMaxHeadDim];
  const float scale = quantize(x, count, rounded, kChunk, limit);
  set_column(rounded, count, column, columns);
  return scale;
}

}  // namespace foveal::FOVEAL_ISA
