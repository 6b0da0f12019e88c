// The Hadamard rotation that comes before rounding to 8 bits.
//
// It spreads an outlier over its whole group, so that all elements use the 8 bits about equally. Weights and
// activations get the same rotation, which leaves their product as it was.
#pragma once

#include <array>
#include <bit>
#include <utility>

#include "kernels/elementwise.h"

namespace foveal::FOVEAL_ISA {

// Each lane takes the value of the lane whose number differs in the bit `Step`.
template <int Step, class Vector, int... Lane>
inline Vector swapped(Vector x, std::integer_sequence<int, Lane...>) {
  return Vector{x[Lane ^ Step]...};
}

template <int Step = 1>
inline Floats butterflies_in_lanes(Floats x) {
  if constexpr (Step == kLanes) {
    return x;
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    const Floats signs = []<int... Lane>(std::integer_sequence<int, Lane...>) {
      return Floats{(Lane & Step ? -1.f : 1.f)...};
    }(lanes);
    return butterflies_in_lanes<2 * Step>(fma(x, signs, swapped<Step>(x, lanes)));
  }
}

template <int Count>
inline void butterflies(Floats* x, int stride) {
#pragma GCC unroll 4
  for (int step = 1; step < Count; step *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) {
      if (i & step) continue;
      const Floats a = x[i * stride], b = x[(i + step) * stride];
      x[i * stride] = a + b, x[(i + step) * stride] = a - b;
    }
  }
}

constexpr int kSpanVectors = kSpan / kLanes;

// How many of a group's `count` elements are rotated together: the largest power of two that tiles them.
template <int Span = kSpan>
constexpr int rotated_block(int count) {
  return round_up(count, Span) & -round_up(count, Span);
}

// Without these, what a group's elements have in common would gather in one of them. They are a bent
// function, whose transform has equal magnitudes.
constexpr std::array<float, kGroup> kSigns = [] {
  std::array<float, kGroup> signs;
  for (unsigned i = 0; i < kGroup; ++i) signs[i] = std::popcount(i & i >> 1 & 0x55) % 2 ? -1.f : 1.f;
  return signs;
}();

// Rotates x[0..count), count <= kGroup, padded with zeros to whole spans. The result is longer by the square
// root of `rotated_block`.
template <int Span = kSpan>
inline void rotate(const float* x, int count, Floats* out) {
  constexpr int kVectors = Span / kLanes;
#pragma GCC unroll 4
  for (int first = 0; first < count; first += Span) {
    Floats span[kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      const int at = first + i * kLanes;
      span[i] = at < count ? load_some(x + at, count - at) * load(&kSigns[at]) : Floats{};
      span[i] = butterflies_in_lanes(span[i]);
    }
    butterflies<kVectors>(span, 1);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) out[first / kLanes + i] = span[i];
  }
  const int block = rotated_block<Span>(count);
  for (int first = 0; first < count; first += block) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      Floats* strided = out + first / kLanes + i;
      if (Span < kSpan && block == 8 * Span) butterflies<8>(strided, kVectors);
      if (block == 4 * Span) butterflies<4>(strided, kVectors);
      if (block == 2 * Span) butterflies<2>(strided, kVectors);
    }
  }
}

}  // namespace foveal::FOVEAL_ISA
