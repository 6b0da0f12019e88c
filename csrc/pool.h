// Threads that outlast a call, for builds without OpenMP. Starting them anew would cost as much as a small
// op.
#pragma once

#include <unistd.h>

#include <functional>
#include <memory>

#include "team.h"

namespace foveal {

// Serves one calling thread.
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  ~Pool() {
    for (const auto& worker : workers_) worker->post(nullptr);
  }

  // Calls work(member) on the calling thread and on `size` - 1 others. It must not throw.
  void run(Team& team, int size, const std::function<void(Member&)>& work) {
    if (process_ != getpid()) workers_.clear();  // a fork leaves the threads behind
    process_ = getpid();
    while (std::ssize(workers_) < size - 1) start_worker();
    Job job{team, size, work, size};
    for (int index = 1; index < size; ++index) workers_[index - 1]->post(&job);
    job.take_part(0);
    spin_until([&] { return job.working.load(std::memory_order_acquire) == 0; });
  }

 private:
  struct Job {
    Team& team;
    const int size;
    const std::function<void(Member&)>& work;
    std::atomic<int> working;

    void take_part(int index) noexcept {
      Member member(team, index, size);
      work(member);
      working.fetch_sub(1, std::memory_order_release);
    }
  };

  struct alignas(64) Worker {
    Job* job = nullptr;  // null ends the thread
    std::atomic<unsigned> posts = 0;

    void post(Job* next) {
      job = next;
      posts.fetch_add(1, std::memory_order_release);
      posts.notify_one();
    }

    void serve(int index) {
      // The next op usually follows within a millisecond, and waking a thread takes a tenth of that.
      constexpr int kSpinsBeforeSleep = 5000;
      for (unsigned seen = 0;; ++seen) {
        int spins = 0;
        spin_until(
            [&] { return posts.load(std::memory_order_relaxed) != seen || ++spins > kSpinsBeforeSleep; });
        posts.wait(seen, std::memory_order_acquire);
        if (!job) return;
        job->take_part(index);
      }
    }
  };

  void start_worker() {
    const auto worker = std::make_shared<Worker>();
    std::thread(&Worker::serve, worker, workers_.size() + 1).detach();
    workers_.push_back(worker);
  }

  std::vector<std::shared_ptr<Worker>> workers_;
  pid_t process_ = 0;
};

}  // namespace foveal
