// The instructions of AMX that are used. The tests can put a model of them in this file's place.
// In assembly, since GCC's intrinsics do not tell it what memory they read.
#pragma once

#include <cstdint>

static inline void ldtilecfg(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}
static inline void tilerelease() { asm volatile("tilerelease"); }

template <int Tile>
static inline void tilezero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
static inline void tileloadd(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(rows), "r"(stride) : "memory");
}

template <int Tile>
static inline void tilestored(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(rows), "r"(stride) : "memory");
}

template <int Sums, int Signed, int Unsigned>
static inline void tdpbsud() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Signed), "i"(Unsigned));
}
