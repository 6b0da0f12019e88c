// Vectors and the matmul tile's shape on AArch64, with only what every such processor has.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace foveal::neon {

using Floats = float32x4_t;
using Ints = int32x4_t;

constexpr int kLanes = 4;
constexpr int kMostTileRows = 12;  // 24 sums of the 32 registers

inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }
// Both give NaN where either is NaN. The kernels count on that for `b` only.
inline Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
inline Floats nearest(Floats x) { return vrndnq_f32(x); }
inline Ints to_ints(Floats x) { return vcvtnq_s32_f32(x); }
inline Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }

// x * 2^n, for whole n in -126..127.
inline Floats times_power_of_two(Floats x, Floats n) { return x * (Floats)((to_ints(n) + 127) << 23); }

// For count < kLanes.
inline Floats load_first(const float* p, int count) {
  return Floats{count > 0 ? p[0] : 0.f, count > 1 ? p[1] : 0.f, count > 2 ? p[2] : 0.f, 0.f};
}
inline void store_first(float* p, Floats x, int count) {
  if (count > 0) p[0] = x[0];
  if (count > 1) p[1] = x[1];
  if (count > 2) p[2] = x[2];
}
inline Floats keep_first(Floats x, int count, Floats rest) {
  return vbslq_f32(vcltq_s32(Ints{0, 1, 2, 3}, vdupq_n_s32(count)), x, rest);
}

inline void store_int16(int16_t* p, Ints x) { vst1_s16(p, vqmovn_s32(x)); }

inline float sum_lanes(Floats x) { return vaddvq_f32(x); }
inline float max_lane(Floats x) { return vmaxvq_f32(x); }

// The multiplies spread the first lane themselves, so a plain load will do, which leaves their units free.
// In assembly, or the compilers clear a vector and insert the pair into it.
inline Ints splat_pair(const int16_t* p) {
  typedef int32_t __attribute__((may_alias)) Pair;
  Ints pair;
  asm("ldr %s0, %1" : "=x"(pair) : "m"(*reinterpret_cast<const Pair*>(p)));
  return pair;
}

// sum += a.low * b.low + a.high * b.high, in each lane, for an `a` from splat_pair. Sorting the halves of
// `b` lets both products share one sum, and the compiler sorts once for all rows of a tile.
inline void add_pair_products(Ints& sum, Ints a, Ints b) {
  const uint8x16_t lows_then_highs = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const uint8x16_t sorted = vqtbl1q_u8(vreinterpretq_u8_s32(b), lows_then_highs);
  asm("smlal %0.4s, %2.4h, %1.h[0]\n\tsmlal2 %0.4s, %2.8h, %1.h[1]" : "+w"(sum) : "x"(a), "w"(sorted));
}

// a * b / 2^15 for each int16, rounded.
inline Ints multiply_fractions(Ints a, Ints b) {
  return vreinterpretq_s32_s16(vqrdmulhq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)));
}

}  // namespace foveal::neon
