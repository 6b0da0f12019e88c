// Measures what the machine can do at best, for benchmarks to compare with.
#pragma once

#include <chrono>
#include <cstring>
#include <tuple>

#include "matrix.h"
#include "threads.h"

namespace foveal {

inline void read_memory(const std::byte* memory, size_t bytes) {
  constexpr size_t kStreams = 4, kAhead = 2048;
  const size_t length = bytes / kStreams / 64 * 64;
  uint64_t seen = 0;
  for (size_t offset = 0; offset + kAhead < length; offset += 64) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(memory + stream * length + offset + kAhead);
      seen |= static_cast<uint64_t>(memory[stream * length + offset]);
    }
  }
  asm volatile("" : : "r"(seen));
}

// The best of several tries: int16 operations a second, and bytes read from memory a second.
inline std::tuple<double, double> measure_limits(const InstructionSet& kernels, int threads) {
  const auto best_rate = [threads](int64_t tasks, auto&& task) {
    double best = 0;
    for (int attempt = 0; attempt < 20; ++attempt) {
      std::atomic<int64_t> done = 0;
      const auto start = std::chrono::steady_clock::now();
      run_team(threads, {},
               [&](Member& member) { member.share(tasks, [&](int64_t i) { done += task(i); }); });
      best = std::max(best,
                      done / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
  };
  constexpr int64_t kPiece = 4 << 20, kPieces = 128;  // more than any cache holds
  const std::shared_ptr<std::byte> memory = Slabs().take(kPiece * kPieces);
  std::memset(memory.get(), 1, kPiece * kPieces);
  return {best_rate(int64_t{16} * threads, [&](int64_t) { return kernels.multiply_in_cache(2000); }),
          best_rate(kPieces, [&](int64_t piece) {
            read_memory(memory.get() + piece * kPiece, kPiece);
            return kPiece;
          })};
}

}  // namespace foveal
