// A model of AMX's instructions, as Intel's manual defines them. It aborts where the processor would fault.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

struct TileState {
  uint8_t config[64];  // the palette at 0, each tile's bytes a row from 16 on, and its rows from 48 on
  uint8_t data[8][16][64];

  int rows(int tile) const { return config[48 + tile]; }
  int bytes(int tile) const { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }
  void require(bool holds) const {
    if (config[0] != 1 || !holds) std::abort();
  }
};

thread_local TileState tiles;

void tilerelease() { tiles = {}; }

void ldtilecfg(const void* config) {
  tilerelease();
  std::memcpy(tiles.config, config, sizeof tiles.config);
  for (int tile = 0; tile < 8; ++tile) tiles.require(tiles.rows(tile) <= 16 && tiles.bytes(tile) <= 64);
  for (int i = 1; i < 64; ++i) tiles.require((i >= 16 && i < 32) || (i >= 48 && i < 56) || !tiles.config[i]);
}

template <int Tile>
void tilezero() {
  tiles.require(tiles.rows(Tile) && tiles.bytes(Tile));
  std::memset(tiles.data[Tile], 0, sizeof tiles.data[Tile]);
}

template <int Tile>
void tileloadd(const void* rows, int64_t stride) {
  tilezero<Tile>();
  for (int row = 0; row < tiles.rows(Tile); ++row) {
    std::memcpy(tiles.data[Tile][row], static_cast<const char*>(rows) + row * stride, tiles.bytes(Tile));
  }
}

template <int Tile>
void tilestored(void* rows, int64_t stride) {
  tiles.require(tiles.rows(Tile) && tiles.bytes(Tile));
  for (int row = 0; row < tiles.rows(Tile); ++row) {
    std::memcpy(static_cast<char*>(rows) + row * stride, tiles.data[Tile][row], tiles.bytes(Tile));
  }
}

template <int Sums, int Signed, int Unsigned>
void tdpbsud() {
  static_assert(Sums != Signed && Sums != Unsigned && Signed != Unsigned);
  TileState& state = tiles;
  state.require(state.rows(Sums) == state.rows(Signed) && state.bytes(Sums) == state.bytes(Unsigned) &&
                state.bytes(Signed) == 4 * state.rows(Unsigned));
  const int inputs = state.bytes(Signed), columns = state.bytes(Sums) / 4;
  for (int row = 0; row < state.rows(Sums); ++row) {
    int32_t sums[16];
    std::memcpy(sums, state.data[Sums][row], sizeof sums);
    for (int i = 0; i < inputs; ++i) {
      for (int column = 0; column < columns; ++column) {
        sums[column] += int8_t(state.data[Signed][row][i]) * state.data[Unsigned][i / 4][4 * column + i % 4];
      }
    }
    std::memcpy(state.data[Sums][row], sums, sizeof sums);
  }
}

}  // namespace
