// Products of bytes on AVX-512 with VNNI.
#pragma once

#include "simd.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int kWeightOffset = 128;
constexpr bool kShortSums = false;

inline void add_quad_products(Ints& sum, Ints inputs, Ints weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
}

inline Ints whole_sums(Ints sums) { return sums; }

}  // namespace
}  // namespace foveal::FOVEAL_ISA
