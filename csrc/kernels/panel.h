// A block of rows, rounded to int16, times one panel of a matrix in any form that the int16 tile can read.
#pragma once

#include "kernels/quantize.h"

namespace foveal::FOVEAL_ISA {

// Calls visit(rows) for the part of `range` in each tile.
template <class Visit>
inline void for_tiles(RowRange range, Visit visit) {
  for (int first = range.begin; first < range.end; first = round_up(first + 1, kTileRows)) {
    visit(RowRange{first, std::min<int>(range.end, round_up(first + 1, kTileRows))});
  }
}

// A block's rows as a left operand.
struct Rounded {
  int16_t* values;  // [tiles, chunks, kTileRows, kChunk]
  float* scales;    // [groups, kBlockRows]
  int32_t* starts;  // the same
  int64_t padded_width;

  Rounded(Carver& memory, int64_t width)
      : values(memory.take<int16_t>(kBlockRows * round_up(width, kChunk))),
        scales(memory.take<float>(kBlockRows * ceil_div(width, kGroup))),
        starts(memory.take<int32_t>(kBlockRows * ceil_div(width, kGroup))),
        padded_width(round_up(width, kChunk)) {}

  int16_t* at(int row, int64_t group) const {
    const int in_tile = row % kTileRows;
    return values + (row - in_tile) * padded_width + group * kGroup * kTileRows + in_tile * kChunk;
  }

  // Rounds one group of some rows of a tile, the first of which is x[0].
  void set_group(RowRange rows, int64_t group, Rows<const float> x, int count) const;
};

// Adds the products of some rows with one panel to `sums`.
void add_panel(const Packed& weight, int64_t panel, const Rounded& left, RowRange, Rows<float> sums,
               const Epilogue& = {});

// Asks for the start of a panel, which no earlier reading has asked for.
void prefetch_panel(const Packed& weight, int64_t panel);

// The same from the high plane alone, which leaves each weight within kCoarseError of its integer.
void add_coarse_panel(const Packed& weight, int64_t panel, const Rounded& left, RowRange, Rows<float> sums);

}  // namespace foveal::FOVEAL_ISA
