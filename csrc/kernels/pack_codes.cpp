// Laying out a quantised checkpoint's codes as they are. Only their scales and offsets are rounded.
#include "kernels/quantize.h"
#include "kernels/table.h"
#include "kernels/transpose.h"
#include "kernels/widen.h"

namespace foveal::FOVEAL_ISA {
namespace {

// Widening leaves each weight within 1.5 of its scaled value, which lengthens a group by at most 24. The norm
// is summed in float32, which the rest of its margin covers.
constexpr float kMaxCodedNorm = kMaxNorm - 40, kMaxCodedElement = kMaxSummand - 2;
constexpr int kMostRuns = kGroup / kChunk;

// One group of kLanes neighbouring rows, with a row in each lane. Rows that the source lacks are zeros.
template <int Bits>
class Strip {
 public:
  Strip(const Packed& weight, const CodedRows& source, int64_t first_row, int64_t rows, int64_t group)
      : weight_(weight),
        group_(group),
        count_(weight.group_size(group)),
        run_(weight.code_run),
        runs_(ceil_div(count_, run_)) {
    for (int lane = 0; lane < kLanes; ++lane)
      exists_[lane] = -(first_row + lane >= 0 && first_row + lane < rows);
    gather(source.codes, first_row, group * kGroup, count_, quads_);
    gather(source.scales, first_row, group * kGroup / run_, runs_, scales_);
    if (source.offsets) gather(source.offsets, first_row, group * kGroup / run_, runs_, offsets_);
  }

  // Adds these rows to one half of a panel, in which they must still be zeros.
  void write(int64_t panel, int half) const {
    float* scales = weight_.panel_scales(panel) + group_ * kColumns + half * kLanes;
    const Floats scale = group_scale();
    store(scales, exists_ ? scale : load(scales));
    const auto rounded = [&](Floats x) {
      return (Wrapping)to_ints(scale > 0 ? x / scale : Floats{}) & 0xffff;
    };
    for (int first = 0; first < count_; first += kCodeBlock) {
      Wrapping lines[block_lines(Bits)] = {};
      const int run = first / run_;
      const Wrapping header = rounded(scales_[run] * kTop) |
                              rounded(weight_.has_offsets() ? offsets_[run] : scales_[run + 1] * kTop) << 16;
      lines[0] = half ? Wrapping{} : header;
      lines[1] = half ? header : Wrapping{};
      half ? add_codes<1>(quads_ + first / 4, lines) : add_codes<0>(quads_ + first / 4, lines);
      int16_t* out = weight_.block_values(panel, group_ * kGroup + first);
      for (int i = 0; i < block_lines(Bits); ++i)
        store(out + i * kColumns, load<Wrapping>(out + i * kColumns) | lines[i]);
    }
  }

 private:
  static constexpr float kTop = 1 << (Bits - 1);

  // Transposes `count` elements of each row, in words of 32 bits.
  template <class T, class Vector>
  void gather(Rows<const T> source, int64_t first_row, int64_t first, int count, Vector* out) const {
    constexpr int kInVector = sizeof(Vector) / sizeof(T);
    for (int done = 0; done < count; done += kInVector, out += kLanes) {
      Vector square[kLanes] = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!exists_[lane]) continue;
        const T* given = source[first_row + lane] + first + done;
        if (count - done >= kInVector) {
          square[lane] = load<Vector>(given);
        } else {
          std::memcpy(&square[lane], given, (count - done) * sizeof(T));
        }
      }
      transpose(square);
      std::copy_n(square, kLanes, out);
    }
  }

  // The step of the integers that the weights widen to: 0 for zeros, and NaN if a weight is not finite.
  Floats group_scale() const {
    Floats peak = splat(kTiny), squares{};
    for (int run = 0; run < runs_; ++run) peak = max(peak, abs(scales_[run]) * kTop + abs(offsets_[run]));
    for (int run = 0; run < runs_; ++run) {
      Ints sum{}, sum_of_squares{};
      for (int quad = run * run_ / 4; quad < (run + 1) * run_ / 4; ++quad) {
        for (int byte = 0; byte < 2; ++byte) {
          const Ints codes = (Ints)field<8>((Words)quads_[quad], byte);
          const Ints low = (Ints)((Wrapping)codes << 16) >> 16, high = codes >> 16;
          sum += low + high;
          sum_of_squares += low * low + high * high;
        }
      }
      const Floats scale = scales_[run] / peak,
                   offset = offsets_[run] / peak;  // so that squares cannot overflow
      const float size = std::min(run_, count_ - run * run_);
      squares += scale * (scale * to_floats(sum_of_squares) + 2.f * offset * to_floats(sum)) +
                 offset * offset * size;
    }
    const Floats scale = peak * max(splat(1 / kMaxCodedElement), sqrt(abs(squares)) / kMaxCodedNorm);
    return peak > kTiny ? scale : squares * 0.f;
  }

  template <int Half>
  static void add_codes(const Wrapping* quads, Wrapping* lines) {
#pragma GCC unroll 16
    for (int pair = 0; pair < kCodeBlock / 2; ++pair) {
      const Wrapping bytes = quads[pair / 2] >> 16 * (pair % 2);
      const Words codes = (Words)((bytes & 0xff) | (bytes & 0xff00) << 8) << (16 - Bits);
#pragma GCC unroll 2
      for (const CodePiece piece : code_pieces(Bits, 2 * pair + Half)) {
        lines[piece.line] |= (Wrapping)((codes & piece.mask) >> piece.shift);
      }
    }
  }

  const Packed& weight_;
  const int64_t group_;
  const int count_, run_, runs_;
  Ints exists_;
  Wrapping quads_[kGroup / 4] = {};  // the codes of four inputs
  Floats scales_[kMostRuns] = {}, offsets_[kMostRuns] = {};
};

template <int Bits>
void pack_group(const Packed& weight, const CodedRows& source, int64_t first, int64_t count, int64_t panel,
                int64_t group) {
  for (int half = 0; half < 2; ++half) {
    Strip<Bits>(weight, source, panel * kColumns + half * kLanes - first, count, group).write(panel, half);
  }
}

}  // namespace

void pack_codes(const Packed& weight, const CodedRows& source, int64_t first, int64_t count, Member& member) {
  const auto pack = weight.bits == 4 ? pack_group<4> : weight.bits == 6 ? pack_group<6> : pack_group<8>;
  const int64_t first_panel = first / kColumns, groups = weight.groups();
  member.share((ceil_div(first + count, kColumns) - first_panel) * groups, [&](int64_t task) {
    pack(weight, source, first, count, first_panel + task / groups, task % groups);
  });
}

}  // namespace foveal::FOVEAL_ISA
