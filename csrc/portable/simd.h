// Vectors and the matmul tile's shape for any little-endian processor, in GCC's and Clang's vector types.
#pragma once

#include <cstdint>
#include <cstring>

namespace foveal::FOVEAL_ISA {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
// A row with a NaN rounds to arbitrary integers. Its scale discards their sums, which must be free to wrap.
using Wrapping = uint32_t __attribute__((vector_size(16)));

constexpr int kLanes = 4;
constexpr int kMostTileRows = 6;  // 12 sums, as there may be only 16 registers

inline Floats splat(float x) { return Floats{x, x, x, x}; }
// Rounds twice: without the instruction, a true fma is a slow library call.
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats sqrt(Floats x) {
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
}
// Both give `b` where either is NaN.
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

// Adding this to an x below 2^22 in size rounds it, and leaves it in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
inline Floats nearest(Floats x) { return x + kRounder - kRounder; }
inline Ints to_ints(Floats x) { return (Ints)((Wrapping)(x + kRounder) - (Wrapping)splat(kRounder)); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// x * 2^n, for whole n in -126..127.
inline Floats times_power_of_two(Floats x, Floats n) {
  return x * (Floats)(((Wrapping)to_ints(n) + 127) << 23);
}

// For count < kLanes.
inline Floats load_first(const float* p, int count) {
  return Floats{count > 0 ? p[0] : 0.f, count > 1 ? p[1] : 0.f, count > 2 ? p[2] : 0.f, 0.f};
}
inline void store_first(float* p, Floats x, int count) {
  if (count > 0) p[0] = x[0];
  if (count > 1) p[1] = x[1];
  if (count > 2) p[2] = x[2];
}
inline Floats keep_first(Floats x, int count, Floats rest) { return Ints{0, 1, 2, 3} < count ? x : rest; }

inline void store_int16(int16_t* p, Ints x) {
  using Shorts = int16_t __attribute__((vector_size(8)));
  const Shorts narrow = __builtin_convertvector(x, Shorts);
  std::memcpy(p, &narrow, sizeof narrow);
}

inline float sum_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline float max_lane(Floats x) {
  const Floats half = max(x, Floats{x[2], x[3], x[0], x[1]});
  return half[0] > half[1] ? half[0] : half[1];
}

inline Ints splat_pair(const int16_t* p) {
  int32_t pair;
  std::memcpy(&pair, p, sizeof pair);
  return Ints{pair, pair, pair, pair};
}

// sum += a.low * b.low + a.high * b.high, in each lane.
inline void add_pair_products(Ints& sum, Ints a, Ints b) {
#ifdef __SSE2__
  // Every x86-64 has this, and no 32-bit multiply; GCC does not find it in the lines below.
  asm("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sum), "+&x"(a) : "x"(b));
#else
  const auto low = [](Ints x) { return (Ints)((Wrapping)x << 16) >> 16; };
  sum = (Ints)((Wrapping)sum + (Wrapping)(low(a) * low(b)) + (Wrapping)((a >> 16) * (b >> 16)));
#endif
}

// a * b / 2^15 for each int16, rounded.
inline Ints multiply_fractions(Ints a, Ints b) {
  const auto low = [](Ints x) { return (Ints)((Wrapping)x << 16) >> 16; };
  const Ints lows = (low(a) * low(b) + 0x4000) >> 15, highs = ((a >> 16) * (b >> 16) + 0x4000) >> 15;
  return (lows & 0xffff) | (Ints)((Wrapping)highs << 16);
}

}  // namespace foveal::FOVEAL_ISA
