// The threads that walk one list of ops together, and how they share each loop.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>

namespace foveal {

struct alignas(64) Counter {
  std::atomic<int64_t> value{0};
};

template <class Done>
void spin_until(Done done) {
  for (int spins = 0; !done(); ++spins) {
    // A long wait means that another thread has lost its core, so offer it this one.
    if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

struct Team {
  Counter arrived;
  Counter round;
  Counter* taken;             // [2, threads]: tasks taken from each thread's share, for even and odd loops
  std::byte* const* scratch;  // [threads]
  std::byte* shared_scratch;
};

// One thread's view of its team.
class Member {
 public:
  Member(Team& team, int index, int size) : team_(team), index_(index), size_(size) {}

  int team_size() const { return size_; }
  std::byte* scratch() const { return scratch_of(index_); }
  std::byte* scratch_of(int member) const { return team_.scratch[member]; }
  std::byte* shared_scratch() const { return team_.shared_scratch; }

  // Runs tasks 0..count on the team, and returns when all are done. A thread takes its own contiguous
  // share first, so that neighbouring tasks reuse its caches, and then helps with the others' shares.
  template <class Task>
  void share(int64_t count, Task&& task) {
    Counter* taken = team_.taken + (loops_++ % 2) * size_;
    for (int turn = 0; turn < size_; ++turn) {
      const int owner = (index_ + turn) % size_;
      const int64_t first = count * owner / size_, length = count * (owner + 1) / size_ - first;
      std::atomic<int64_t>& next = taken[owner].value;
      while (next.load(std::memory_order_relaxed) < length) {
        const int64_t offset = next.fetch_add(1, std::memory_order_relaxed);
        if (offset < length) task(first + offset);
      }
    }
    wait_for_all();
    taken[index_].value.store(0, std::memory_order_relaxed);  // unused until after the next wait
  }

 private:
  void wait_for_all() {
    if (team_.arrived.value.fetch_add(1, std::memory_order_acq_rel) + 1 == size_) {
      team_.arrived.value.store(0, std::memory_order_relaxed);
      team_.round.value.store(loops_, std::memory_order_release);
      return;
    }
    spin_until([&] { return team_.round.value.load(std::memory_order_acquire) == loops_; });
  }

  Team& team_;
  const int index_, size_;
  int64_t loops_ = 0;
};

// Cuts cache-aligned arrays from scratch memory. Given no memory it only counts, so that one
// function both sizes a kernel's scratch and lays it out.
class Carver {
 public:
  explicit Carver(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(size_t count) {
    T* array = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += (count * sizeof(T) + 63) / 64 * 64;
    return array;
  }
  size_t used() const { return used_; }

 private:
  std::byte* memory_;
  size_t used_ = 0;
};

}  // namespace foveal
