// Vectors and the matmul tile's shape on AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace foveal::FOVEAL_ISA {

using Floats = __m512;
using Ints = __v16si;

constexpr int kLanes = 16;
constexpr int kMostTileRows = 12;  // 24 sums of the 32 registers

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
// Both give `b` where either is NaN.
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats nearest(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
inline Ints to_ints(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
inline Floats to_floats(Ints x) { return _mm512_cvtepi32_ps((__m512i)x); }
inline Floats times_power_of_two(Floats x, Floats n) { return _mm512_scalef_ps(x, n); }

// A number whose floor is the exponent for `times_power_of_two`, and what x has beyond that.
inline void split_exponent(Floats x, Floats& whole, Floats& part) {
  whole = x;
  part = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

inline __mmask16 first_lanes(int count) { return count >= kLanes ? 0xffff : (1u << count) - 1; }
inline Floats load_first(const float* p, int count) { return _mm512_maskz_loadu_ps(first_lanes(count), p); }
inline void store_first(float* p, Floats x, int count) { _mm512_mask_storeu_ps(p, first_lanes(count), x); }
inline Floats keep_first(Floats x, int count, Floats rest) {
  return _mm512_mask_mov_ps(rest, first_lanes(count), x);
}

inline void store_int16(int16_t* p, Ints x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtsepi32_epi16((__m512i)x));
}

inline float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
inline float max_lane(Floats x) { return _mm512_reduce_max_ps(x); }

inline Ints splat_pair(const int16_t* p) {
  int32_t pair;
  std::memcpy(&pair, p, sizeof pair);
  return (Ints)_mm512_set1_epi32(pair);
}

// sum += a.low * b.low + a.high * b.high, in each lane. In assembly, or GCC copies the sums around.
inline void add_pair_products(Ints& sum, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// a * b / 2^15 for each int16, rounded.
inline Ints multiply_fractions(Ints a, Ints b) { return (Ints)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b); }

}  // namespace foveal::FOVEAL_ISA
