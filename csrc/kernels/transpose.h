// Transposing a square of kLanes vectors in registers.
#pragma once

#include <utility>

#include "kernels/elementwise.h"

namespace foveal::FOVEAL_ISA {

// The lanes of `a` and `b` in turns, from lane `First` of each on.
template <int First, class Vector, int... Lane>
inline Vector zipped(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  return Vector{(Lane % 2 ? b : a)[First + Lane / 2]...};
}

template <class Vector>
inline void transpose(Vector (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zipped<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = zipped<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

}  // namespace foveal::FOVEAL_ISA
