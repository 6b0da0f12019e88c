// A model of AVX-VNNI's instruction, as Intel's manual defines it.
#pragma once

#include <cstdint>

template <class Vector>
[[gnu::noinline]] static void vpdpbusd(Vector& sums, Vector unsigned_bytes, Vector signed_bytes) {
  for (int lane = 0; lane < 8; ++lane) {
    for (int shift = 0; shift < 32; shift += 8) {
      sums[lane] += uint8_t(unsigned_bytes[lane] >> shift) * int8_t(signed_bytes[lane] >> shift);
    }
  }
}
