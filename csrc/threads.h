// Starts a team on OpenMP's threads, which PyTorch also uses: two pools would fight for the cores.
// A build without OpenMP has a pool of its own.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#else
#include "pool.h"
#endif

#include <memory>
#include <vector>

#include "arrays.h"

namespace foveal {

// Memory for the calling thread's teams. It is kept, as fresh pages would cost a fault each.
inline std::byte* scratch_memory(size_t bytes) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    memory.reset();
    capacity = 0;
    memory.reset(new Line[ceil_div(bytes, sizeof(Line))]);
    capacity = bytes;
  }
  return reinterpret_cast<std::byte*>(memory.get());
}

// Calls work(member) on every thread, without the GIL.
template <class Work>
void run_team(int threads, ScratchSize scratch, Work&& work, Rehearsal* rehearsal = nullptr) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must lie between 1 and 4096");
  const size_t each = round_up(scratch.each, 64);
  std::byte* memory = scratch_memory(threads * each + scratch.shared);
  std::vector<std::byte*> own(threads);
  for (int index = 0; index < threads; ++index) own[index] = memory + index * each;
  Team team(std::move(own), memory + threads * each);
  team.rehearsal = rehearsal;
  const auto take_part = [&](Member& member) {
    if (rehearsal) rehearsal->enter(member.index(), member.team_size());
    work(member);
    if (rehearsal) rehearsal->leave(member.index());
  };
  nb::gil_scoped_release release;
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  {
    Member member(team, omp_get_thread_num(), omp_get_num_threads());
    take_part(member);
  }
#else
  thread_local Pool pool;
  pool.run(team, threads, take_part);
#endif
}

}  // namespace foveal
