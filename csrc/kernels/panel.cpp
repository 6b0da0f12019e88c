#include "kernels/panel.h"

#include "kernels/widen.h"

namespace foveal::FOVEAL_ISA {
namespace {

// Widening in registers takes some from the sums.
constexpr int kNarrowTileRows = kMostTileRows * 2 / 3;

constexpr int kScalesAhead = 2;  // groups

// With more tiles, the share of the next group that each asks for is small enough to be asked for at once.
constexpr int kFewTiles = 4;

// Weights that one tile reads as they come from memory.
template <class Reader>
struct Streamed {
  Reader reader;
  auto operator()(int chunk) const {
    reader.ask_ahead(chunk);
    return reader(chunk);
  }
};

// Weights in L1, whose tile asks for a share of the next group's at each chunk.
struct Overlapped {
  Panel panel;
  Prefetcher next_group;
  int first_share;
  Strips operator()(int chunk) const {
    next_group.ask_for(first_share + chunk);
    return panel(chunk);
  }
};

struct Product {
  const Packed& weight;
  const int64_t panel;
  const Rounded& left;
  const RowRange range;
  const Rows<float> sums;
  const Epilogue& epilogue;

  int chunks(int64_t group) const { return ceil_div(weight.group_size(group), kChunk); }

  AddScaled adder(int64_t group, int first) const {
    return {left.scales + group * kBlockRows + first,
            weight.panel_scales(panel) + group * kColumns,
            {sums[first], sums.stride}};
  }

  // A lone tile widens the weights in its registers, as they come from memory.
  template <class Reader, int Height>
  void add_by_one_tile() const {
    for (int64_t group = 0; group < weight.groups(); ++group) {
      prefetch(weight.panel_scales(panel) + (group + kScalesAhead) * kColumns, kColumns);
      multiply_tile<Height>(range.end - range.begin, left.at(range.begin, group), chunks(group),
                            Streamed<Reader>{{weight, panel, group}}, adder(group, range.begin));
    }
    epilogue(range);
  }

  // Several tiles meet a group while it is in L1.
  template <class Reader>
  void add_by_tiles(int tiles) const {
    alignas(64) int16_t widened[kGroup * kColumns];
    alignas(64) int32_t widened_starts[kColumns];
    for (int64_t group = 0; group < weight.groups(); ++group) {
      const Reader reader(weight, panel, group);
      prefetch(weight.panel_scales(panel) + (group + kScalesAhead) * kColumns, kColumns);
      if constexpr (std::is_same_v<Reader, WidePanel>) {
        const bool has_starts = kWinograd && weight.headroom;
        add_group(group, reader, has_starts ? stored_starts(group) : nullptr, reader.after(chunks(group)),
                  tiles);
      } else {
        widen(reader, chunks(group), widened);
        start_columns(Panel{widened}, chunks(group), widened_starts);
        add_group(group, Panel{widened}, widened_starts, reader.after(chunks(group)), tiles);
      }
    }
  }

 private:
  const int32_t* stored_starts(int64_t group) const {
    const bool is_last = group + 1 == weight.groups();
    prefetch(weight.group_starts(panel + is_last, is_last ? 0 : group + 1), kColumns);
    return weight.group_starts(panel, group);
  }

  void add_group(int64_t group, Panel right, const int32_t* column_starts, Prefetcher next_group,
                 int tiles) const {
    const int count = chunks(group);
    const bool is_last = group + 1 == weight.groups();
    next_group = next_group.in_shares(tiles > kFewTiles ? tiles : tiles * count);
    int index = 0;
    for_tiles(range, [&](RowRange tile) {
      const auto multiply = [&](const auto& weights) {
        const Starts starts{left.starts + group * kBlockRows + tile.begin, column_starts};
        multiply_tile(tile.end - tile.begin, left.at(tile.begin, group), count, weights, starts,
                      adder(group, tile.begin));
      };
      if (tiles > kFewTiles) {
        next_group.ask_for(index++);
        multiply(right);
      } else {
        multiply(Overlapped{right, next_group, count * index++});
      }
      if (is_last) epilogue(tile);
    });
  }
};

template <class Reader>
void add(const Product& product) {
  constexpr int kHeight =
      std::is_same_v<Reader, WidePanel> ? kTileRows : std::min(kTileRows, kNarrowTileRows);
  const auto [begin, end] = product.range;
  const int tiles = ceil_div(end, kTileRows) - begin / kTileRows;
  if (tiles == 1 && end - begin <= kHeight) return product.add_by_one_tile<Reader, kHeight>();
  product.add_by_tiles<Reader>(tiles);
}

template <int Bits>
auto coded_adder(const Packed& weight) {
  return weight.has_offsets() ? add<CodedPanel<Bits, true>> : add<CodedPanel<Bits, false>>;
}

auto adder(const Packed& weight) {
  switch (weight.bits) {
    case 4:
      return weight.code_run ? coded_adder<4>(weight) : add<NarrowPanel<4>>;
    case 6:
      return coded_adder<6>(weight);
    case 8:
      return weight.code_run ? coded_adder<8>(weight) : add<NarrowPanel<8>>;
    case 12:
      return add<PlanarPanel<true>>;
    default:
      return add<WidePanel>;
  }
}

}  // namespace

// With a loop for each step, the rows hide each other's latency.
void Rounded::set_group(RowRange range, int64_t group, Rows<const float> x, int count) const {
  const int rows = range.end - range.begin;
  const int64_t first = group * kBlockRows + range.begin;
  int16_t* out = at(range.begin, group);
  float multipliers[kTileRows];
  for (int row = 0; row < rows; ++row) multipliers[row] = multiplier_of(x[row], count, kMaxSummand);
  for (int row = 0; row < rows; ++row) {
    prefetch(x[row] + count, count);
    scales[first + row] = round_chunks(x[row], count, multipliers[row], out + row * kChunk, kTileChunk);
  }
  for (int row = 0; kWinograd && row < rows; ++row) {
    starts[first + row] = start_of(out + row * kChunk, ceil_div(count, kChunk), kTileChunk);
  }
}

void add_panel(const Packed& weight, int64_t panel, const Rounded& left, RowRange range, Rows<float> sums,
               const Epilogue& epilogue) {
  const Packed* part = weight.parts ? weight.parts : &weight;
  for (; panel >= part->panels(); ++part) panel -= part->panels();
  const auto add_product = adder(*part);
  add_product({*part, panel, left, range, sums, epilogue});
}

void prefetch_panel(const Packed& weight, int64_t panel) {
  const Packed* part = weight.parts ? weight.parts : &weight;
  for (; panel >= part->panels(); ++part) panel -= part->panels();
  prefetch(part->panel_scales(panel), kScalesAhead * kColumns);
  prefetch(part->bits == 12 ? part->high_plane(panel, 0) : part->panel_values(panel), kAheadBytes / 2);
  if (part->bits == 12) prefetch(part->low_plane(panel, 0), kAheadBytes / 2);
}

void add_coarse_panel(const Packed& weight, int64_t panel, const Rounded& left, RowRange range,
                      Rows<float> sums) {
  add<PlanarPanel<false>>({weight, panel, left, range, sums, Epilogue()});
}

}  // namespace foveal::FOVEAL_ISA
