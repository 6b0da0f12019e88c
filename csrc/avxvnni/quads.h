// Products of bytes on AVX-VNNI, which extends AVX2.
#pragma once

#include <instructions.h>

#include "simd.h"

namespace foveal::avx2 {
namespace {

constexpr int kWeightOffset = 128;
constexpr bool kShortSums = false;

inline void add_quad_products(Ints& sum, Ints inputs, Ints weights) { vpdpbusd(sum, weights, inputs); }

inline Ints whole_sums(Ints sums) { return sums; }

}  // namespace
}  // namespace foveal::avx2
