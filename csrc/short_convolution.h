// LFM2's mixer: a causal convolution of each channel by itself, between two gates.
//
// It is a few multiplications for each value, so one portable build serves every instruction set.
#pragma once

#include <algorithm>

#include "ops.h"

namespace foveal {

struct ShortConvolution {
  static constexpr int kMaxTaps = 16, kStrip = 256;

  int64_t channels;
  int taps;
  Rows<const float> input;   // [rows, 3 * channels]: the input's gates, the output's gates, and the values
  Rows<const float> filter;  // [taps, channels], the oldest tap first
  Rows<float> output;        // [rows, channels]
  Rows<float> states;        // [slots, (taps - 1) * channels]: the last gated values, the oldest first

  void operator()(std::span<const StateRun> runs, Member& member) const {
    const int64_t strips = ceil_div(channels, kStrip), sequences = std::ssize(runs);
    member.share(strips * sequences,
                 [&](int64_t task) { advance(runs[task % sequences], task / sequences * kStrip); });
  }

 private:
  void advance(const StateRun& run, int64_t first) const {
    const int64_t width = std::min<int64_t>(kStrip, channels - first);
    float ring[kMaxTaps][kStrip] = {};  // token t's tap k is at (t + k) % taps
    for (int tap = 0; run.source >= 0 && tap < taps - 1; ++tap) {
      std::copy_n(states[run.source] + tap * channels + first, width, ring[tap]);
    }
    auto save = run.saves.begin();
    for (int64_t token = 0; token < run.count; ++token) {
      const float* row = input[run.first_row + token] + first;
      float *newest = ring[(token + taps - 1) % taps], *out = output[run.first_row + token] + first;
      float sums[kStrip] = {};
      for (int64_t i = 0; i < width; ++i) newest[i] = row[i] * row[2 * channels + i];
      for (int tap = 0; tap < taps; ++tap) {
        const float *weights = filter[tap] + first, *values = ring[(token + tap) % taps];
        for (int64_t i = 0; i < width; ++i) sums[i] += weights[i] * values[i];
      }
      for (int64_t i = 0; i < width; ++i) out[i] = row[channels + i] * sums[i];
      for (; save != run.saves.end() && save->tokens == token + 1; ++save) {
        for (int tap = 0; tap < taps - 1; ++tap) {
          std::copy_n(ring[(token + 1 + tap) % taps], width, states[save->slot] + tap * channels + first);
        }
      }
    }
  }
};

}  // namespace foveal
