#include "sequences.h"

namespace foveal {

Sequences::Sequences(const std::vector<int64_t>& starts, const std::vector<int64_t>& counts,
                     std::vector<std::vector<int32_t>> pages, const std::vector<Pairs>& spans,
                     const std::vector<StateSlots>& states)
    : pages_(std::move(pages)) {
  require(starts.size() == counts.size() && starts.size() == pages_.size(),
          "each sequence needs a start, a count and pages");
  require(
      (spans.empty() || spans.size() == starts.size()) && (states.empty() || states.size() == starts.size()),
      "spans and states are for all sequences, or for none");
  saves_.reserve(states.size());  // as `state_runs_` points into it
  for (size_t i = 0; i < starts.size(); ++i) {
    const int64_t room = pages_[i].size() * kPageTokens;
    require(starts[i] >= 0 && counts[i] >= 1 && starts[i] <= room - counts[i],
            "a sequence overruns its pages");
    for (int32_t page : pages_[i]) {
      require(page >= 0, "a page number is negative");
      highest_page_ = std::max<int64_t>(highest_page_, page);
    }
    const int64_t start = starts[i], end = start + counts[i];
    int64_t index = start;
    const auto add_runs = [&](int64_t until, int64_t span_end) {
      for (; index < until; index += runs_.back().count) {
        const int64_t count = std::min<int64_t>(kRunTokens, until - index);
        runs_.push_back({rows_ + index - start, count, index, pages_[i].data(), span_end});
      }
    };
    for (const auto& [span_start, span_end] : spans.empty() ? Pairs() : spans[i]) {
      require(index <= span_start && span_start < span_end && span_end <= end,
              "spans must ascend within their sequence's rows");
      add_runs(span_start, 0);
      add_runs(span_end, span_end);
    }
    add_runs(end, 0);
    if (!states.empty()) add_states(start, counts[i], states[i]);
    rows_ += counts[i];
  }
}

void Sequences::add_states(int64_t start, int64_t count, const StateSlots& slots) {
  const auto& [source, wanted] = slots;
  require((source >= 0) == (start > 0), "a sequence needs a state to go on from, except at its start");
  highest_slot_ = std::max(highest_slot_, source);
  std::vector<StateSave>& saves = saves_.emplace_back();
  for (const auto& [position, slot] : wanted) {
    require(position > start + (saves.empty() ? 0 : saves.back().tokens) && position <= start + count,
            "saved states must ascend within their sequence's rows");
    require(slot >= 0, "a state's slot is negative");
    highest_slot_ = std::max(highest_slot_, slot);
    saves.push_back({position - start, slot});
  }
  state_runs_.push_back({rows_, count, source, saves});
}

}  // namespace foveal
