#include "harness.h"

namespace foveal::testing {

// Over more than one group of threads, with fewer tasks than threads and with many more.
void test_team() {
  for (int size : {1, 2, kGroupThreads, 2 * kGroupThreads + 3}) {
    constexpr int kCounts[] = {0, 1, 5, 19, 20, 300, 2, 77};
    std::vector<std::vector<int>> runs;
    for (int count : kCounts) runs.emplace_back(count);
    std::atomic<bool> is_whole = true;
    Threads(size, {}).run([&](Member& member) {
      for (std::vector<int>& loop : runs) {
        member.share(loop.size(), [&](int64_t task) { ++loop[task]; });
        if (std::ranges::count(loop, 1) != std::ssize(loop)) is_whole = false;
      }
    });
    expect(is_whole, label("each task has run once when a loop returns, on threads", {size}));
  }
}

}  // namespace foveal::testing
