// A step's sequences, checked and cut into the runs that the kernels take.
#pragma once

#include <utility>
#include <vector>

#include "arrays.h"

namespace foveal {

using Pairs = std::vector<std::pair<int64_t, int64_t>>;
using StateSlots = std::pair<int64_t, Pairs>;  // the source, and (position, slot) for each state to save

// Where the rows of a step lie in their sequences, and those in the cache.
class Sequences {
 public:
  // `spans` and `states` are empty, or have an entry for each sequence. A span is an image's (start, end).
  Sequences(const std::vector<int64_t>& starts, const std::vector<int64_t>& counts,
            std::vector<std::vector<int32_t>> pages, const std::vector<Pairs>& spans,
            const std::vector<StateSlots>& states);
  Sequences(const Sequences&) = delete;

  std::span<const TokenRun> runs() const { return runs_; }
  std::span<const StateRun> state_runs() const { return state_runs_; }
  int64_t rows() const { return rows_; }
  int64_t highest_page() const { return highest_page_; }
  int64_t highest_slot() const { return highest_slot_; }

 private:
  void add_states(int64_t start, int64_t count, const StateSlots& slots);

  std::vector<std::vector<int32_t>> pages_;
  std::vector<std::vector<StateSave>> saves_;
  std::vector<TokenRun> runs_;
  std::vector<StateRun> state_runs_;
  int64_t rows_ = 0, highest_page_ = -1, highest_slot_ = -1;
};

}  // namespace foveal
