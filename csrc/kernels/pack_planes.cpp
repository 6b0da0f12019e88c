// Rounding a matrix to 12 bits, as a high plane of 8 and a low plane of 4.
#include "kernels/quantize.h"
#include "kernels/table.h"
#include "kernels/transpose.h"

namespace foveal::FOVEAL_ISA {
namespace {

// The norm of a group is then at most 2,047 * 16, which is within kMaxNorm.
constexpr float kLargest = 2047;

// One group of kLanes rows, with a row in each lane.
class Strip {
 public:
  // Rows past `rows`, and inputs past `inputs`, are zeros.
  Strip(Rows<const float> source, int64_t first_row, int64_t rows, int inputs)
      : size_(round_up(inputs, kSpan)) {
    for (int first = 0; first < size_; first += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const bool exists = first_row + i < rows && first < inputs;
        square[i] = exists ? load_some(source[first_row + i] + first, inputs - first) : Floats{};
      }
      transpose(square);
      std::copy_n(square, kLanes, values_ + first);
    }
    choose_step();
  }

  Floats scale() const { return scale_; }
  Wrapping operator[](int input) const { return (Wrapping)to_ints(values_[input] * multiplier_); }

 private:
  // The finest step that holds the peak is not always the best. With the next power of two, all but the
  // smallest weights of a bfloat16 checkpoint are exact.
  void choose_step() {
    Floats peak{}, faults{};  // the latter is NaN where a weight is not finite
    for (int i = 0; i < size_; ++i) {
      peak = max(peak, abs(values_[i]));
      faults += values_[i] * 0.f;
    }
    const Floats finest = max(peak, splat(kTiny)) / kLargest;
    const Floats power = (Floats)(((Wrapping)finest + 0x7fffff) & 0x7f800000);
    const Floats ratio = power / finest;
    const Floats step = squared_error(power) * ratio * ratio < squared_error(finest) ? power : finest;
    multiplier_ = 1.f / step;
    scale_ = step + faults;
  }

  // In steps.
  Floats squared_error(Floats step) const {
    const Floats multiplier = 1.f / step;
    Floats sums[2] = {};
    for (int i = 0; i < size_; ++i) {
      const Floats exact = values_[i] * multiplier, error = nearest(exact) - exact;
      sums[i % 2] = fma(error, error, sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  const int size_;
  Floats values_[kGroup], multiplier_, scale_;
};

}  // namespace

void pack_planes(const Packed& weight, Rows<const float> source, int64_t first, int64_t count,
                 Member& member) {
  const int64_t groups = weight.groups();
  member.share(ceil_div(count, kColumns) * groups, [&](int64_t task) {
    const int64_t top = task / groups * kColumns, group = task % groups, panel = (first + top) / kColumns;
    const int inputs = weight.group_size(group);
    const Rows<const float> rows{source.data + group * kGroup, source.stride};
    const Strip halves[2] = {{rows, top, count, inputs}, {rows, top + kLanes, count, inputs}};
    for (int half = 0; half < 2; ++half) {
      store(weight.panel_scales(panel) + group * kColumns + half * kLanes, halves[half].scale());
    }
    int16_t *high = weight.high_plane(panel, group), *low = weight.low_plane(panel, group);
    for (int input = 0; input < round_up(inputs, kSpan); input += 4, high += 2 * kColumns, low += kColumns) {
      Wrapping highs[2] = {}, lows{};
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const int pair = i / 4, parity = i / 2 % 2, half = i % 2;
        const Wrapping value = halves[half][input + 2 * pair + parity];
        highs[pair] |= (value >> 4 & 0xff) << (16 * parity + 8 * half);
        lows |= (value & 0xf) << (16 * parity + 8 * pair + 4 * half);
      }
      store(high, highs[0]);
      store(high + kColumns, highs[1]);
      store(low, lows);
    }
  });
}

}  // namespace foveal::FOVEAL_ISA
