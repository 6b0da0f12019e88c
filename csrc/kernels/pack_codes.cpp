// Laying out a quantised checkpoint's codes as they are. Only their scales and offsets are rounded.
#include "kernels/quantize.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

// Widening leaves each weight within 1.5 of its scaled value, which lengthens a group by at most 24.
constexpr float kMaxCodedNorm = kMaxNorm - 24, kMaxCodedElement = kMaxElement - 2;

// Into one column's fields of a block.
template <int Bits, int Half>
void write_block(const int8_t* codes, int count, int16_t* lines) {
#pragma GCC unroll 32
  for (int i = 0; i < kCodeBlock; ++i) {
    const uint16_t code = i < count ? static_cast<uint8_t>(codes[i]) << (16 - Bits) : 0;
    const auto write = [&](CodePiece piece) {
      int16_t& word = lines[piece.line * kColumns + i % 2];
      if (piece.mask) word = (word & ~(piece.mask >> piece.shift)) | (code & piece.mask) >> piece.shift;
    };
    const auto [high, low] = code_pieces(Bits, i / 2 * 2 + Half);
    write(high), write(low);
  }
}

// One group of one row.
template <int Bits>
void pack_group(const Packed& weight, const CodedRows& source, int64_t row, int64_t output, int64_t group) {
  const int run = weight.code_run, count = weight.group_size(group);
  const int64_t first = group * kGroup, panel = output / kColumns;
  const int8_t* codes = source.codes[row] + first;
  const float *scales = source.scales[row] + first / run, top = 1 << (Bits - 1);
  const auto offset = [&](int index) {
    return source.offsets ? source.offsets[row][first / run + index] : 0.f;
  };
  double squares = 0, peak = 0;
  for (int index = 0; index * run < count; ++index) {
    int sum = 0, sum_of_squares = 0;
    const int end = std::min(count, (index + 1) * run);
    for (int i = index * run; i < end; ++i) sum += codes[i], sum_of_squares += codes[i] * codes[i];
    const double scale = scales[index], shift = offset(index);
    squares += scale * (scale * sum_of_squares + 2 * shift * sum) + shift * shift * (end - index * run);
    peak = std::max(peak, std::abs(scale) * top + std::abs(shift));
  }
  const bool usable = std::isfinite(squares) && peak > kTiny;
  const double factor =
      usable ? std::min(kMaxCodedElement / peak, kMaxCodedNorm / std::sqrt(std::abs(squares))) : 0;
  weight.panel_scales(panel)[group * kColumns + output % kColumns] = usable ? 1 / factor : squares * 0;

  const int half = output % kColumns / kLanes, lane = output % kLanes;
  const auto rounded = [&](float x) { return static_cast<int16_t>(usable ? std::lrint(x * factor) : 0); };
  for (int start = 0; start < count; start += kCodeBlock) {
    int16_t* lines = weight.block_values(panel, first + start) + 2 * lane;
    const int index = start / run;
    lines[half * kColumns] = rounded(scales[index] * top);
    lines[half * kColumns + 1] = rounded(weight.has_offsets()  ? offset(index)
                                         : start + run < count ? scales[index + 1] * top
                                                               : 0);
    (half ? write_block<Bits, 1> : write_block<Bits, 0>)(codes + start, count - start, lines);
  }
}

}  // namespace

void pack_codes(const Packed& weight, const CodedRows& source, int64_t first, int64_t count, Member& member) {
  const auto pack = weight.bits == 4 ? pack_group<4> : weight.bits == 6 ? pack_group<6> : pack_group<8>;
  // By panel, as two of its columns share each word.
  const int64_t first_panel = first / kColumns;
  member.share(ceil_div(first + count, kColumns) - first_panel, [&](int64_t task) {
    const int64_t top = (first_panel + task) * kColumns, end = std::min(top + kColumns, first + count);
    for (int64_t output = std::max(top, first); output < end; ++output) {
      for (int64_t group = 0; group < weight.groups(); ++group)
        pack(weight, source, output - first, output, group);
    }
  });
}

}  // namespace foveal::FOVEAL_ISA
