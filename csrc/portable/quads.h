// Products of bytes as two products of int16, for the portable kernels and for NEON without a dot product.
#pragma once

#include "kernels/widen.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int kWeightOffset = 0;
constexpr bool kShortSums = false;

inline void add_quad_products(Ints& sum, Ints inputs, Ints weights) {
  for (int byte = 0; byte < 2; ++byte) {
    add_pair_products(sum, (Ints)field<8>((Words)inputs, byte), (Ints)field<8>((Words)weights, byte));
  }
}

inline Ints whole_sums(Ints sums) { return sums; }

}  // namespace
}  // namespace foveal::FOVEAL_ISA
