// Rounding a matrix into its packed form.
#include "kernels/quantize.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr float kMaxMultiplier = 127;
constexpr int kMaxGain = 16;

// One group of one band, rounded to int16 first: every row is then finite, and of about one norm.
struct Patch {
  int16_t values[kGroup / 2][kBand][2] = {};
  float scales[kBand] = {};

  // One input of kLanes neighbouring rows.
  Floats at(int input, int first_row) const {
    const Ints pairs = load<Ints>(values[input / 2][first_row]);
    return to_floats((input % 2 ? pairs : pairs << 16) >> 16);
  }
};

// Training keeps an input's weights small where its activations are huge, so that is where a rounding
// error costs most. An input that is quieter than the average gets a step that is finer in proportion.
void choose_gains(const Patch& patch, int inputs, int16_t* gains) {
  float energies[kGroup], total = 0;
  for (int input = 0; input < inputs; ++input) {
    Floats squares{};
    for (int row = 0; row < kBand; row += kLanes) squares += patch.at(input, row) * patch.at(input, row);
    total += energies[input] = sum_lanes(squares);
  }
  for (int input = 0; input < round_up(inputs, kSpan); ++input) {
    const float loudness = input < inputs && total > 0 ? std::sqrt(energies[input] * inputs / total) : 1.f;
    gains[input] = static_cast<int16_t>(std::clamp<long>(std::lrint(kMaxGain * loudness), 1, kMaxGain));
  }
}

// The weights that share a multiplier, in each of kLanes rows: every other input of a span.
template <int Bits>
struct Block {
  static constexpr int kSize = kSpan / 2;
  static constexpr float kTop = (1 << (Bits - 1)) - 1;  // codes run from -kTop - 1 to kTop
  const Floats* first;

  Floats operator[](int index) const { return first[2 * index]; }

  Floats code(int index, Floats multiplier) const {
    return min(splat(kTop), max(splat(-kTop - 1), nearest((*this)[index] * (1.f / multiplier))));
  }

  Floats squared_error(Floats multiplier) const {
    Floats sum{};
    for (int i = 0; i < kSize; ++i) {
      const Floats error = fma(code(i, multiplier), -multiplier, (*this)[i]);
      sum = fma(error, error, sum);
    }
    return sum;
  }

  Floats best_multiplier() const {
    Floats highest{}, lowest{};
    for (int i = 0; i < kSize; ++i) highest = max(highest, (*this)[i]), lowest = min(lowest, (*this)[i]);
    const Floats peak = max(highest, -lowest);
    // The sign turns the peak toward the negative codes, of which there is one more.
    const Floats sign = highest > -lowest ? splat(-1.f) : splat(1.f);
    const auto whole = [&](Floats x) {
      return sign * min(splat(kMaxMultiplier), max(splat(1.f), nearest(x)));
    };
    Floats best = whole(peak / kTop + 0.5f);  // rounded up, so that it clips nothing
    if constexpr (Bits == 4) {
      Floats least = squared_error(best);
      for (float peak_code = kTop; peak_code <= kTop + 2.5f; peak_code += 0.25f) {
        const Floats multiplier = whole(peak / peak_code), error = squared_error(multiplier);
        best = error < least ? multiplier : best;
        least = min(least, error);
      }
    }
    return best;
  }
};

// Sets a field, which must be zero, in the even or the odd words of a line.
template <int Bits>
void set_field(int16_t* line, int parity, int index, Floats value) {
  const Ints bits = (to_ints(value) & ((1 << Bits) - 1)) << (16 * parity + Bits * index);
  store(line, load<Ints>(line) | bits);
}

// Writes one group of the kLanes rows from `row` on. `gains` is null where the format has none.
template <int Bits>
void narrow_strip(const Packed& weight, int64_t row, int64_t group, const Patch& patch,
                  const int16_t* gains) {
  constexpr int kFields = 16 / Bits;
  const int64_t panel = row / kColumns;
  const int strip = row % kColumns / kLanes, inputs = round_up(weight.group_size(group), kSpan);
  Floats values[kGroup], peak{};
  for (int i = 0; i < inputs; ++i) {
    values[i] = patch.at(i, row % kBand) * (gains ? 1.f / gains[i] : 1.f);
    peak = max(peak, abs(values[i]));
  }
  // Zero is a code, so rounding at most doubles a weight: from half the norm, no sum can leave int32.
  const Floats factor = min(splat(0.5f), Block<Bits>::kTop * kMaxMultiplier / max(peak, splat(1.f)));
  for (int i = 0; i < inputs; ++i) values[i] *= factor;
  store(weight.panel_scales(panel) + group * kColumns + strip * kLanes,
        load(patch.scales + row % kBand) / factor);

  for (int first = 0; first < inputs; first += kSpan) {
    int16_t* lines = weight.span_values(panel, group * kGroup + first);
    if (strip == 0) std::fill_n(lines, span_lines(Bits) * kColumns, 0);
    for (int parity = 0; parity < 2; ++parity) {
      const Block<Bits> block{values + first + parity};
      const Floats multiplier = block.best_multiplier();
      set_field<8>(lines, parity, strip, multiplier);
      for (int pair = 0; pair < block.kSize; ++pair) {
        const int index = 2 * pair + strip;
        set_field<Bits>(lines + (1 + index / kFields) * kColumns, parity, index % kFields,
                        block.code(pair, multiplier));
      }
    }
  }
}

template <int Bits>
void pack_narrow(const Packed& weight, Rows<const float> source, int64_t first, int64_t count,
                 Member& member) {
  member.share(ceil_div(count, kBand) * weight.groups(), [&](int64_t task) {
    const int64_t top = task / weight.groups() * kBand, group = task % weight.groups();
    const int rows = std::min<int64_t>(kBand, count - top), inputs = weight.group_size(group);
    Patch patch;
    for (int row = 0; row < rows; ++row) {
      patch.scales[row] = quantize_column(source[top + row] + group * kGroup, inputs,
                                          &patch.values[0][row][0], kBand, kMaxElement);
    }
    int16_t* gains = Bits == 4 ? weight.band_gains(first + top) + group * kGroup : nullptr;
    if (gains) choose_gains(patch, inputs, gains);
    for (int row = 0; row < rows; row += kLanes) {
      narrow_strip<Bits>(weight, first + top + row, group, patch, gains);
    }
  });
}

}  // namespace

void pack(const Packed& weight, Rows<const float> source, int64_t first, int64_t count, Member& member) {
  if (weight.rotated) {
    return member.share(ceil_div(count, kColumns), [&](int64_t task) {
      for (int64_t row = task * kColumns; row < std::min(count, (task + 1) * kColumns); ++row) {
        weight.rotated->pack_row(weight, source[row], first + row);
      }
    });
  }
  if (weight.bits == 12) return pack_planes(weight, source, first, count, member);
  if (weight.bits == 8) return pack_narrow<8>(weight, source, first, count, member);
  if (weight.bits == 4) return pack_narrow<4>(weight, source, first, count, member);
  member.share(ceil_div(count, kColumns), [&](int64_t task) {
    for (int64_t row = task * kColumns; row < std::min(count, (task + 1) * kColumns); ++row) {
      const int64_t panel = (first + row) / kColumns, column = (first + row) % kColumns;
      for (int64_t group = 0; group < weight.groups(); ++group) {
        const int inputs = weight.group_size(group);
        int16_t rounded[kGroup];
        weight.panel_scales(panel)[group * kColumns + column] =
            quantize(source[row] + group * kGroup, inputs, rounded, kChunk,
                     weight.headroom ? kMaxSummand : kMaxElement);
        set_column(rounded, inputs, weight.panel_values(panel) + group * kGroup * kColumns + 2 * column,
                   kColumns);
        if (weight.headroom)
          weight.group_starts(panel, group)[column] = start_of(rounded, ceil_div(inputs, kChunk), kChunk);
      }
    }
  });
}

}  // namespace foveal::FOVEAL_ISA
