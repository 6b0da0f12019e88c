// Float maths on vectors and rows, written once for every instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "ops.h"
#include "simd.h"

namespace foveal::FOVEAL_ISA {

// Other views of a vector. Signed numbers may not overflow, so sums that wrap are unsigned.
using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
using Words = uint16_t __attribute__((vector_size(sizeof(Ints))));
using Wrapping = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr float kLog2E = 1.44269504089f;

template <class Vector = Floats>
inline Vector load(const void* p) {
  Vector x;
  std::memcpy(&x, p, sizeof x);
  return x;
}

template <class Vector>
inline void store(void* p, Vector x) {
  std::memcpy(p, &x, sizeof x);
}

// Up to a vector of the `left` elements at `p`; lanes past them read as zero and are not written.
inline Floats load_some(const float* p, int64_t left) {
  return left >= kLanes ? load(p) : load_first(p, static_cast<int>(left));
}

inline void store_some(float* p, Floats x, int64_t left) {
  left >= kLanes ? store(p, x) : store_first(p, x, static_cast<int>(left));
}

// For short pieces of rows that lie far apart, which the processor cannot foresee.
// GCC deletes a call to a function that only prefetches, so all such functions are forced inline.
template <class T>
[[gnu::always_inline]] inline void prefetch(const T* p, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(p + i, 0, 2);
}

inline Floats abs(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

// Its coefficients come from the highest power down.
template <size_t Terms>
inline Floats polynomial(const std::array<float, Terms>& coefficients, Floats x) {
  Floats sum = splat(coefficients[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < Terms; ++i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// 2^x for x <= 60, to a relative 2e-7. It is exactly 1 at 0 and keeps NaN. The floor of 2^-60 keeps
// later products clear of subnormal numbers, which are slow.
inline Floats exp2(Floats x) {
  constexpr std::array kPowers{1.32647272e-3f, 9.67151299e-3f, 5.55073358e-2f,
                               2.40222424e-1f, 6.93147003e-1f, 1.f};
  x = max(splat(-60.f), x);
  const Floats whole = nearest(x);
  return times_power_of_two(polynomial(kPowers, x - whole), whole);
}

// An instruction set may have a quicker one of its own.
template <class Vector>
inline void split_exponent(Vector x, Vector& whole, Vector& part) {
  x = max(splat(-60.f), x);
  whole = nearest(x - 0.5f);
  part = x - whole;
}

// 2^x for x <= 0, where it will be rounded to an integer. `powers` is a polynomial for x in 0..1.
template <size_t Terms>
inline Floats rough_exp2(Floats x, const std::array<float, Terms>& powers) {
  Floats whole, part;
  split_exponent(x, whole, part);
  return times_power_of_two(polynomial(powers, part), whole);
}

template <size_t Terms>
constexpr std::array<float, Terms> scaled(std::array<float, Terms> coefficients, float factor) {
  for (float& coefficient : coefficients) coefficient *= factor;
  return coefficients;
}

// x * sigmoid(y)
inline Floats times_sigmoid(Floats x, Floats y) { return x / (1.f + exp2(min(splat(60.f), y * -kLog2E))); }

// By Abramowitz and Stegun's formula 7.1.26 for erfc, which is good to 1.5e-7.
inline Floats exact_gelu(Floats x) {
  const Floats z = abs(x) * 0.70710678f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  Floats p = splat(1.061405429f);
  for (float c : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) p = fma(p, t, splat(c));
  const Floats tail = 0.5f * p * t * exp2(z * z * -kLog2E);
  return max(Floats{}, x) - abs(x) * tail;
}

inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu:
      return exact_gelu(x);
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 = sigmoid(2u)
      return times_sigmoid(x, x * fma(x * x, splat(1.5957691216f * 0.044715f), splat(1.5957691216f)));
    case Activation::kQuickGelu:
      return times_sigmoid(x, x * 1.702f);
    default:
      return x;
  }
}

inline void normalize(const Norm& norm, const float* x, int64_t width, float* out) {
  float mean = 0;
  if (norm.centered) {
    Floats sum{};
    for (int64_t i = 0; i < width; i += kLanes) sum += load_some(x + i, width - i);
    mean = sum_lanes(sum) / width;
  }
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats d = load_some(x + i, width - i) - mean;
    if (width - i < kLanes) d = keep_first(d, width - i, Floats{});
    squares = fma(d, d, squares);
  }
  const float scale = 1.f / std::sqrt(sum_lanes(squares) / width + norm.eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    Floats y = (load_some(x + i, left) - mean) * scale * load_some(norm.weight + i, left);
    if (norm.bias) y += load_some(norm.bias + i, left);
    store_some(out + i, y, left);
  }
}

// Normalises and rotates one head where asked to. Returns `head` itself or `buffer`.
inline const float* prepare_head(const float* head, int dim, const Norm& norm, const float* rotation,
                                 float* buffer) {
  if (norm.weight) {
    normalize(norm, head, dim, buffer);
    head = buffer;
  }
  if (!rotation) return head;
  const int half = dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load_some(head + i, left), b = load_some(head + half + i, left);
    const Floats cos = load_some(rotation + i, left), sin = load_some(rotation + half + i, left);
    store_some(buffer + i, a * cos - b * sin, left);
    store_some(buffer + half + i, b * cos + a * sin, left);
  }
  return buffer;
}

}  // namespace foveal::FOVEAL_ISA
