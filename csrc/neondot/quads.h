// Products of bytes with Arm's dot product extension.
#pragma once

#include "simd.h"

namespace foveal::neon {
namespace {

constexpr int kWeightOffset = 0;
constexpr bool kShortSums = false;

// For `inputs` from splat_pair, which fills only the first lane.
inline void add_quad_products(Ints& sum, Ints inputs, Ints weights) {
  asm("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(inputs), "w"(weights));
}

inline Ints whole_sums(Ints sums) { return sums; }

}  // namespace
}  // namespace foveal::neon
