// Products of bytes on AVX2. Widening each to 32 bits would cost all that bytes gain, so the sums have 16.
#pragma once

#include "simd.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int kWeightOffset = 64;
constexpr bool kShortSums = true;

// The sums wrap on their way, and are right at the end.
inline void add_quad_products(Ints& sum, Ints inputs, Ints weights) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(weights), "x"(inputs));
}

inline Ints whole_sums(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

}  // namespace
}  // namespace foveal::FOVEAL_ISA
