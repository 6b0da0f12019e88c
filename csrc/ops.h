// What each kernel takes, and the table of kernels that an instruction set provides.
//
// A row's result depends on that row alone: integer sums are exact in any order, and every float sum
// runs in one fixed order. Batches, chunks and thread counts therefore change no bit.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "team.h"

namespace foveal {

constexpr int kGroup = 256;       // inner elements that share a scale, so that an outlier coarsens few others
constexpr int kChunk = 16;        // inner sizes are padded to a multiple of this
constexpr int kPageTokens = 16;   // tokens in a page of the KV cache
constexpr int kMaxHeadDim = 512;  // a head is scaled as one group
constexpr int kRunTokens = 24;    // query tokens in one task of paged attention
constexpr int kRunQueries = 96;   // queries in one task of tower attention
constexpr int kRunKeys = 128;     // that attention weighs together
constexpr int kBlockRows = 192;   // the most that are rounded together

constexpr int kMaxRank = 1536;  // of an adapter's update to one matrix, fused parts together

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;
  T* operator[](int64_t row) const { return data + row * stride; }
  explicit operator bool() const { return data != nullptr; }
};

constexpr int kSpan = 64;   // inputs whose narrow weights share two multipliers: the even's, and the odd's
constexpr int kBand = 128;  // outputs whose 4-bit weights share a gain for each input

constexpr int span_lines(int bits) { return 1 + kSpan * bits / 16; }

constexpr int kCoarseError =
    8;  // the most that a 12-bit weight lies from the middle of its high plane's step

constexpr int kCodeBlock = 32;  // inputs whose codes follow one pair of headers

constexpr int block_lines(int bits) { return 2 + kCodeBlock * bits / 16; }

// Some bits of a code. Shifted left and masked, their word has them where they stand in code << (16 - bits).
struct CodePiece {
  int line, shift;
  uint16_t mask;
};

// Of a block's code number 2 * pair + half. At 6 bits, three words hold a code at each end, and two more
// codes between those.
constexpr std::array<CodePiece, 2> code_pieces(int bits, int field) {
  const uint16_t whole = 0xffff << (16 - bits);
  if (bits != 6) return {{{2 + field / (16 / bits), field % (16 / bits) * bits, whole}}};
  const int first = 2 + field / 8 * 3, index = field % 8;
  if (index < 6) return {{{first + index / 2, index % 2 * 10, whole}}};
  return {{{first + index - 6, 6, 0xf000}, {first + 2, 2 * (index - 5), 0x0c00}}};
}

// Codes that a checkpoint holds, and what restores them: code * scale + offset.
struct CodedRows {
  Rows<const int8_t> codes;   // [rows, inputs], signed
  Rows<const float> scales;   // [rows, inputs / run]
  Rows<const float> offsets;  // the same where a run is a block, and none where it is a chunk
};

struct Packed;

// Rows that were rotated and rounded to 8 bits, as the left operand of a matmul.
struct ByteRows {
  int8_t* values;   // [spans, rows, kSpan], and room to read on to a multiple of kByteRowsRead rows
  float* scales;    // [groups, rows]
  int32_t* starts;  // [groups, rows]: what each sum starts at
  int rows;

  ByteRows from(int row) const { return {values + row * kSpan, scales + row, starts + row, rows}; }
};
constexpr int kByteRowsRead = 16;

// Some neighbouring rows of a block.
struct RowRange {
  int begin, end;
};

// Takes each tile's rows as soon as their sums are whole, so that its stores drain behind the next tile.
struct Epilogue {
  virtual void operator()(RowRange) const {}
};

struct AttentionOp;

// An instruction set's matmul of 8 by 8 bits.
struct ByteKernels {
  int group;          // inputs that share a scale
  int weight_offset;  // added to each weight, modulo 256
  void (*pack_row)(const Packed&, const float* weights, int64_t output);
  void (*round_row)(const Packed&, const float* inputs, const ByteRows&, int row);
  void (*add_panel)(const Packed&, int64_t panel, const ByteRows&, float* sums, const Epilogue&);
  void (*attention)(const AttentionOp&, Member&);  // null where 16 bits serve better
};

// A weight matrix [outputs, inputs] of integers under float scales, cut into panels of `columns` outputs.
//
// The integers are int16, or narrow: a code of 8 or 4 bits, times an 8-bit multiplier, times (at 4 bits) a
// gain of 1 to 16. A narrow panel is [spans, span_lines, columns / 2, 2] words, so that shifts alone widen
// it. A word serves one column in each half of the panel, for the even or for the odd inputs. The first
// line holds the multipliers; the rest hold the codes, as fields [pairs, halves] from the lowest bits up.
//
// A matrix in planes has 12 bits. All its high planes come first, as [panels, pairs, columns] words of two
// bytes, laid out as a narrow panel's codes are. The low planes follow, with four fields of 4 bits to a word.
//
// A rotated matrix has 8 bits, and meets inputs of 8 bits. Its panel is [padded inputs / 4, columns, 4]
// bytes.
//
// A coded matrix keeps a quantised checkpoint's own codes of 4, 6 or 8 bits, as `code_pieces`. Its panel is
// [blocks, block_lines, columns] words. A block's first two lines have a pair of words for each column: a
// multiplier and an offset, or else a multiplier for each of its two chunks.
//
// A stacked matrix has no values of its own. Its panels are those of its parts, which may differ in form.
struct Packed {
  int16_t* values = nullptr;  // at 16 bits, [panels, padded inputs / 2, columns, 2]
  float* scales = nullptr;    // [panels, groups, columns]
  int16_t* gains = nullptr;   // [bands, padded inputs]
  int64_t outputs = 0, inputs = 0, columns = 0;
  int bits = 16;
  const ByteKernels* rotated = nullptr;
  int code_run = 0;               // inputs that share a multiplier, if it is coded: a block or a chunk
  const Packed* parts = nullptr;  // if it is stacked
  bool headroom = false;          // whether its int16 keep within 15 bits, and each panel ends with starts

  bool has_offsets() const { return code_run == kCodeBlock; }
  int64_t panels() const { return ceil_div(outputs, columns); }
  int64_t groups() const { return ceil_div(inputs, kGroup); }
  int group_size(int64_t group) const { return std::min<int64_t>(kGroup, inputs - group * kGroup); }
  int64_t padded_inputs() const { return round_up(inputs, bits == 16 ? kChunk : kSpan); }
  int64_t scales_a_column() const { return rotated ? ceil_div(inputs, rotated->group) : groups(); }
  int64_t panel_words() const {
    if (rotated) return padded_inputs() * columns / 2;
    if (code_run) return ceil_div(inputs, kCodeBlock) * block_lines(bits) * columns;
    if (bits == 12) return padded_inputs() * columns * 3 / 4;
    if (bits == 16) return (padded_inputs() + (headroom ? 2 * groups() : 0)) * columns;
    return ceil_div(inputs, kSpan) * span_lines(bits) * columns;
  }
  int16_t* panel_values(int64_t panel) const { return values + panel * panel_words(); }
  int8_t* panel_bytes(int64_t panel) const { return reinterpret_cast<int8_t*>(panel_values(panel)); }
  int16_t* high_plane(int64_t panel, int64_t group) const {
    return values + (panel * padded_inputs() + group * kGroup) * columns / 2;
  }
  int16_t* low_plane(int64_t panel, int64_t group) const {
    return high_plane(panels(), 0) + (panel * padded_inputs() + group * kGroup) * columns / 4;
  }
  int32_t* group_starts(int64_t panel, int64_t group) const {
    return reinterpret_cast<int32_t*>(panel_values(panel) + padded_inputs() * columns) + group * columns;
  }
  int16_t* span_values(int64_t panel, int64_t input) const {
    return panel_values(panel) + input / kSpan * span_lines(bits) * columns;
  }
  int16_t* block_values(int64_t panel, int64_t input) const {
    return panel_values(panel) + input / kCodeBlock * block_lines(bits) * columns;
  }
  float* panel_scales(int64_t panel) const { return scales + panel * scales_a_column() * columns; }
  int16_t* band_gains(int64_t output) const { return gains + output / kBand * padded_inputs(); }
};

struct Norm {
  const float* weight = nullptr;  // null: no norm
  const float* bias = nullptr;
  float eps = 0;
  bool centered = false;  // LayerNorm if set, else RMSNorm
};

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kQuickGelu };

struct NormOp {
  Rows<const float> input;
  Rows<float> output;
  int64_t width;
  Norm norm;
};

// (activation(norm(input)) * factor + residual) * scale, and then cap * tanh(that / cap). Each is optional.
struct RowwiseOp {
  Rows<const float> input, factor, residual;
  Rows<float> output;
  int64_t width;
  Norm norm;
  Activation activation;
  float scale, cap;
};

// activation(norm(input) weight' + bias) * (norm(input) up' + up_bias) + residual
struct LinearOp {
  Rows<const float> input, residual;
  Rows<float> output;
  Norm norm;
  Packed weight, up;
  const float *bias, *up_bias;
  Activation activation;
  int64_t site, up_site;  // where adapters keep their updates to the two matrices; -1 for nowhere
};

constexpr int kMostHeadRows = 8;  // beyond which arithmetic, and not memory, bounds a head

// input weight', of which only each row's `count` largest need be exact. `weight` is in planes, and has at
// least `count` panels.
struct HeadOp {
  Rows<const float> input;
  Rows<float> output;
  Packed weight;
  int count;
};

// At most kBlockRows neighbouring rows, and the matrices that they meet in place of a LinearOp's own.
struct RowGroup {
  int64_t first;
  int rows;
  const Packed *weight, *up;
};

struct Expert {
  Packed gate, up, down;
};

// Each row passes its `chosen` best experts, which are weighed by the softmax of their scores.
struct ExpertsOp {
  Rows<const float> input, residual;
  Rows<const float> scores;  // [rows, experts], and one more column if there is `shared`
  Rows<const float> shared;  // optional: added times the sigmoid of that column
  Rows<float> output;
  Norm norm;
  std::span<const Expert> experts;
  const float* expert_scales;  // optional
  int chosen;
  Activation activation;
};

// An adapter adds `expand` times `shrink` to a matrix, and may then scale each of its rows.
struct LowRank {
  Packed shrink, expand;
  const float* scale = nullptr;  // [outputs]
};

// Neighbouring rows that use one adapter.
struct AdapterRun {
  int64_t first, count;
  std::span<const LowRank> updates;  // by site; empty matrices where there is none

  const LowRank* at(int64_t site) const {
    return site >= 0 && site < std::ssize(updates) && updates[site].shrink.values ? &updates[site] : nullptr;
  }
};

// At most kRunKeys neighbouring keys of one segment.
struct KeyRun {
  int64_t first, count;
};

// At most kRunQueries neighbouring queries, and the key runs of their segment.
struct QueryRun {
  int64_t first, count, first_key_run, key_runs;
};

struct AttentionOp {
  Rows<const float> query, key, value;  // [rows, heads * head_dim]
  Rows<const float> rotation;           // [rows, head_dim]: cosines, then sines; optional
  Rows<float> output;
  int heads, head_dim;
  const KeyRun* key_runs;
  const QueryRun* query_runs;
  int64_t key_run_count, query_run_count;
  int longest_key_run = kRunKeys;
};

// At most kRunTokens neighbouring tokens of one sequence.
struct TokenRun {
  int64_t first_row, count, first_index;  // `first_index` counts from the start of the sequence
  const int32_t* pages;
  int64_t span_end = 0;  // of the image that all these tokens belong to, if any
};

// How a layer departs from plain causal attention. `AttentionKind` in ops/backend.py describes the fields.
struct AttentionKind {
  int64_t window = 0;
  int unrotated = 0;
  bool adjacent_pairs = false, gated = false, shared = false, keys_are_values = false, sees_spans = false;
};

struct PagedAttentionOp {
  Rows<const float> qkv;       // [rows, (heads + 2 * kv_heads) * head_dim], unless `kind` says otherwise
  Rows<const float> rotation;  // [rows, head_dim - kind.unrotated]
  Rows<float> output;
  Rows<std::byte> cache;  // [pages, kv_heads * head_page_bytes]
  Norm query_norm, key_norm;
  int heads, kv_heads, head_dim;
  AttentionKind kind{};
  Norm value_norm{};

  int query_blocks() const { return kind.gated ? 2 * heads : heads; }  // of head_dim columns each
  int blocks() const { return query_blocks() + (kind.shared ? 0 : kind.keys_are_values ? 1 : 2) * kv_heads; }
};

// The state after the first `tokens` of a run goes to `slot`.
struct StateSave {
  int64_t tokens, slot;
};

// One sequence's rows, and where its recurrent state is read from (-1 at its start) and written to.
struct StateRun {
  int64_t first_row, count, source;
  std::span<const StateSave> saves;  // ascending
};

struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, taps;

  int64_t channels() const { return int64_t{2} * key_heads * key_dim + int64_t{value_heads} * value_dim; }
  int64_t input_width() const { return channels() + int64_t{value_heads} * value_dim; }
  int head_channels() const { return 2 * key_dim + value_dim; }
  int64_t matrix_floats() const { return key_dim * round_up(value_dim, 64); }
  // A value head's state: its matrix, then the last inputs of the channels that it reads.
  int64_t head_floats() const { return matrix_floats() + (taps - 1) * head_channels(); }
};

struct GatedDeltaOp : DeltaShape {
  Rows<const float> input;           // queries, keys and values; then the output's gates
  Rows<const float> steps;           // [rows, 2 * value_heads]: each head's beta; then its step
  Rows<const float> filter;          // [taps, channels], the oldest tap first
  Rows<float> output;                // [rows, value_heads * value_dim]
  Rows<float> states;                // [slots, value_heads * head_floats]
  const float *rates, *step_biases;  // [value_heads]
  Norm norm;                         // of each head's output
};

struct ScratchSize {
  size_t each = 0, shared = 0;
};

struct InstructionSet {
  const char* name;
  int columns;  // of a weight panel
  void (*pack)(const Packed&, Rows<const float> source, int64_t first, int64_t count, Member&);
  void (*pack_codes)(const Packed&, const CodedRows&, int64_t first, int64_t count, Member&);
  void (*norm)(const NormOp&, int64_t rows, Member&);
  void (*linear)(const LinearOp&, int64_t rows, std::span<const AdapterRun>, Member&);
  void (*head)(const HeadOp&, int64_t rows, Member&);
  void (*attention)(const AttentionOp&, Member&);
  void (*paged_attention)(const PagedAttentionOp&, std::span<const TokenRun>, Member&);
  void (*rowwise)(const RowwiseOp&, int64_t rows, Member&);
  void (*experts)(const ExpertsOp&, int64_t rows, Member&);
  void (*gated_delta)(const GatedDeltaOp&, std::span<const StateRun>, Member&);
  ScratchSize (*experts_scratch)(const ExpertsOp&);
  ScratchSize (*gated_delta_scratch)(const GatedDeltaOp&);
  ScratchSize (*linear_scratch)(const LinearOp&);
  ScratchSize (*head_scratch)(const HeadOp&);
  ScratchSize (*attention_scratch)(const AttentionOp&);
  ScratchSize (*paged_attention_scratch)(const PagedAttentionOp&);
  int64_t (*head_page_bytes)(int head_dim);
  int64_t (*multiply_in_cache)(int64_t rounds);  // gives the operations that it did
  const ByteKernels* bytes = nullptr;
};

}  // namespace foveal
