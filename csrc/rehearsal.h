// Times the tasks of a team of any size on one core, for benchmarks that predict the speed on many.
#pragma once

#include <chrono>
#include <utility>
#include <vector>

#include "team.h"

namespace foveal {

// The members take turns, so each has the core to itself, and none steals from another.
class TimedRehearsal : public Rehearsal {
 public:
  // [loops, members]: the seconds that a member spent before the loop, and then on each of its tasks.
  std::vector<std::vector<std::vector<double>>> loops;

  void enter(int member, int size) override {
    wait_for_turn(member);
    size_ = size;
  }

  void share(int member, int64_t first, int64_t end, const std::function<void(int64_t)>& task) override {
    const double before = lap();
    if (member == 0) loops.emplace_back(size_);
    std::vector<double>& times = loops.back()[member];
    times.reserve(1 + end - first);
    times.push_back(before);
    lap();
    for (int64_t index = first; index < end; ++index) {
      task(index);
      times.push_back(lap());
    }
    leave(member);
    wait_for_turn(member);
  }

  void leave(int member) override {
    std::atomic<int>& next = turns_[(member + 1) % size_];
    next.store(1);
    next.notify_one();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void wait_for_turn(int member) {
    turns_[member].wait(0);
    turns_[member].store(0);
    lap();
  }

  double lap() {
    const Clock::time_point start = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - start).count();
  }

  std::atomic<int> turns_[kMaxThreads] = {1};
  int size_ = 0;
  Clock::time_point last_;
};

}  // namespace foveal
