// The one instruction of AVX-VNNI that is used. The tests can put a model of it in this file's place.
#pragma once

template <class Vector>
static inline void vpdpbusd(Vector& sums, Vector unsigned_bytes, Vector signed_bytes) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
}
