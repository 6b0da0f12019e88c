// The threads that walk one list of ops together, and how they share each loop.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace foveal {

constexpr int kMaxThreads = 4096;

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

// Stands in for a team's own way of sharing a loop, so that a team of any size can be timed on one core.
class Rehearsal {
 public:
  virtual ~Rehearsal() = default;
  virtual void enter(int member, int size) = 0;
  virtual void leave(int member) = 0;
  // Runs these tasks of a member, and returns when every member has run its own.
  virtual void share(int member, int64_t first, int64_t end, const std::function<void(int64_t)>& task) = 0;
};

// Neighbouring threads wait in groups, of which only the last to arrive touches the team's own counter.
constexpr int kGroupThreads = 8;

struct Team {
  std::vector<Counter> taken;    // [2, threads]: tasks taken from each thread's share, for even and odd loops
  std::vector<Counter> arrived;  // [groups]: threads at the barrier
  Counter groups_arrived, round;
  std::vector<std::byte*> scratch;  // [threads]
  std::byte* shared_scratch;
  Rehearsal* rehearsal = nullptr;

  Team(std::vector<std::byte*> own, std::byte* shared)
      : taken(2 * own.size()),
        arrived(own.size() / kGroupThreads + 1),
        scratch(std::move(own)),
        shared_scratch(shared) {}
};

// One thread's view of its team.
class Member {
 public:
  Member(Team& team, int index, int size) : team_(team), index_(index), size_(size) {}

  int index() const { return index_; }
  int team_size() const { return size_; }
  std::byte* scratch() const { return scratch_of(index_); }
  std::byte* scratch_of(int member) const { return team_.scratch[member]; }
  std::byte* shared_scratch() const { return team_.shared_scratch; }

  // The task with which this thread will begin a loop of `count`, or -1 if it has no share in it.
  int64_t first_task(int64_t count) const {
    const int64_t first = start_of_share(count, index_);
    return first < start_of_share(count, index_ + 1) ? first : -1;
  }

  // Runs tasks 0..count on the team, and returns when all are done. A thread takes its own contiguous
  // share first, so that neighbouring tasks reuse its caches, and then helps with its neighbours' shares.
  // Taking a task stalls a core's stream of loads, so small and even tasks are best taken several at once.
  template <class Task>
  void share(int64_t count, Task&& task, int64_t most_at_once = 1) {
    if (team_.rehearsal) [[unlikely]] {
      return team_.rehearsal->share(index_, start_of_share(count, index_), start_of_share(count, index_ + 1),
                                    std::ref(task));
    }
    Counter* taken = team_.taken.data() + (loops_++ % 2) * size_;
    // A look at another's share costs a cache miss, so a thread takes no more looks than a share has tasks.
    // In a loop with fewer tasks than threads, those without one go straight to the barrier.
    const int neighbours = std::min<int64_t>(size_ - 1, (count - 1) / size_);
    for (int turn = 0; turn <= neighbours; ++turn) {
      const int owner = (index_ + turn) % size_;
      const int64_t first = start_of_share(count, owner), length = start_of_share(count, owner + 1) - first;
      std::atomic<int64_t>& next = taken[owner].value;
      for (int64_t left; (left = length - next.load(std::memory_order_relaxed)) > 0;) {
        const int64_t wanted = std::min((left + 1) / 2, most_at_once);
        const int64_t offset = next.fetch_add(wanted, std::memory_order_relaxed);
        for (int64_t i = offset; i < std::min(offset + wanted, length); ++i) task(first + i);
      }
    }
    wait_for_all();
    taken[index_].value.store(0, std::memory_order_relaxed);  // unused until after the next wait
  }

 private:
  int64_t start_of_share(int64_t count, int member) const { return count * member / size_; }

  static bool is_last(Counter& arrived, int expected) {
    if (expected == 1) return true;
    if (arrived.value.fetch_add(1, std::memory_order_acq_rel) + 1 < expected) return false;
    arrived.value.store(0, std::memory_order_relaxed);
    return true;
  }

  void wait_for_all() {
    const int group = index_ / kGroupThreads, groups = (size_ - 1) / kGroupThreads + 1;
    if (is_last(team_.arrived[group], std::min(kGroupThreads, size_ - group * kGroupThreads)) &&
        is_last(team_.groups_arrived, groups)) {
      return team_.round.value.store(loops_, std::memory_order_release);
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
