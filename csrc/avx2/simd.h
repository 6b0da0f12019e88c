// Vectors and the matmul tile's shape on AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace foveal::FOVEAL_ISA {

using Floats = __m256;
using Ints = __v8si;

constexpr int kLanes = 8;
constexpr int kMostTileRows = 6;  // 12 sums, 2 weights, an input and a product fill the 16 registers

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
// Both give `b` where either is NaN.
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats nearest(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline Ints to_ints(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
inline Floats to_floats(Ints x) { return _mm256_cvtepi32_ps((__m256i)x); }

// x * 2^n, for whole n in -126..127.
inline Floats times_power_of_two(Floats x, Floats n) { return x * (Floats)((to_ints(n) + 127) << 23); }

inline __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Floats load_first(const float* p, int count) { return _mm256_maskload_ps(p, first_lanes(count)); }
inline void store_first(float* p, Floats x, int count) { _mm256_maskstore_ps(p, first_lanes(count), x); }
inline Floats keep_first(Floats x, int count, Floats rest) {
  return _mm256_blendv_ps(rest, x, (Floats)first_lanes(count));
}

inline void store_int16(int16_t* p, Ints x) {
  const __m128i low = _mm256_castsi256_si128((__m256i)x), high = _mm256_extracti128_si256((__m256i)x, 1);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm_packs_epi32(low, high));
}

inline float sum_lanes(Floats x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

inline float max_lane(Floats x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

inline Ints splat_pair(const int16_t* p) {
  int32_t pair;
  std::memcpy(&pair, p, sizeof pair);
  return (Ints)_mm256_set1_epi32(pair);
}

// sum += a.low * b.low + a.high * b.high, in each lane. In assembly, or GCC reorders the sums and spills.
inline void add_pair_products(Ints& sum, Ints a, Ints b) {
  Ints product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(product) : "x"(a), "x"(b));
}

// a * b / 2^15 for each int16, rounded.
inline Ints multiply_fractions(Ints a, Ints b) { return (Ints)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b); }

}  // namespace foveal::FOVEAL_ISA
