#include "ggml_blocks.h"

#include <bit>
#include <cmath>
#include <map>

#include "threads.h"

namespace foveal {
namespace {

using Byte = uint8_t;

// Where one block's results go.
struct Out {
  int8_t* codes;
  float *scales, *offsets;
};

float half_at(const Byte* bytes) {
  const uint32_t half = bytes[0] | bytes[1] << 8, exponent = half >> 10 & 31, fraction = half & 1023;
  const float size =
      exponent == 0 ? fraction * 0x1p-24f
                    : std::bit_cast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return half >> 15 ? -size : size;
}

// Each `Run` bytes hold `Run` values in their lowest bits, the next `Run` above those, and so on.
template <int Count, int Bits, int Run>
std::array<Byte, Count> fields(const Byte* bytes) {
  constexpr int kInByte = 8 / Bits;
  std::array<Byte, Count> values;
#pragma GCC unroll 32
  for (int run = 0; run < Count / Run; ++run) {
    for (int i = 0; i < Run; ++i) {
      values[run * Run + i] = bytes[run / kInByte * Run + i] >> run % kInByte * Bits & ((1 << Bits) - 1);
    }
  }
  return values;
}

template <int LowBits, size_t Count>
std::array<Byte, Count> joined(std::array<Byte, Count> low, const std::array<Byte, Count>& high) {
  for (size_t i = 0; i < Count; ++i) low[i] |= high[i] << LowBits;
  return low;
}

// Codes are centred, and moved to the top of 4 or 6 bits, where the kernels are most exact.
template <int Bits>
struct Width {
  static constexpr int kMiddle = 1 << (Bits - 1), kGain = 1 << Bits % 2;

  template <size_t Count>
  static void set_codes(const std::array<Byte, Count>& codes, Out out) {
    for (size_t i = 0; i < Count; ++i) out.codes[i] = (codes[i] - kMiddle) * kGain;
  }
  static void set_scales(Out out, int first, int count, float scale) {
    std::fill_n(out.scales + first, count, scale / kGain);
  }
  static void set_scale_and_offset(Out out, int index, float scale, float offset) {
    out.scales[index] = scale / kGain;
    out.offsets[index] = offset + kMiddle * scale;
  }
};

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int Bits, bool HasOffset>
void small_block(const Byte* block, Out out) {
  const Byte* data = block + (HasOffset ? 4 : 2);
  if constexpr (Bits == 4) {
    Width<4>::set_codes(fields<32, 4, 16>(data), out);
  } else {
    Width<5>::set_codes(joined<4>(fields<32, 4, 16>(data + 4), fields<32, 1, 1>(data)), out);
  }
  if constexpr (HasOffset) {
    Width<Bits>::set_scale_and_offset(out, 0, half_at(block), half_at(block + 2));
  } else {
    Width<Bits>::set_scales(out, 0, 2, half_at(block));
  }
}

void q8_0(const Byte* block, Out out) {
  std::copy_n(block + 2, 32, out.codes);
  std::fill_n(out.scales, 2, half_at(block));
}

void q3_k(const Byte* block, Out out) {
  Width<3>::set_codes(joined<2>(fields<256, 2, 32>(block + 32), fields<256, 1, 32>(block)), out);
  const auto scales = joined<4>(fields<16, 4, 8>(block + 96), fields<16, 2, 4>(block + 104));
  const float unit = half_at(block + 108);
  for (int i = 0; i < 16; ++i) Width<3>::set_scales(out, i, 1, (scales[i] - 32) * unit);
}

// Q4_K and Q5_K have eight scales and eight offsets of 6 bits. The last four keep their top two bits above
// the first four.
template <int Bits>
void offset_block(const Byte* block, Out out) {
  if constexpr (Bits == 4) {
    Width<4>::set_codes(fields<256, 4, 32>(block + 16), out);
  } else {
    Width<5>::set_codes(joined<4>(fields<256, 4, 32>(block + 48), fields<256, 1, 32>(block + 16)), out);
  }
  const float unit = half_at(block), offset_unit = -half_at(block + 2);
  for (int i = 0; i < 4; ++i) {
    const int scale = block[4 + i], offset = block[8 + i], last = block[12 + i];
    Width<Bits>::set_scale_and_offset(out, i, (scale & 63) * unit, (offset & 63) * offset_unit);
    Width<Bits>::set_scale_and_offset(out, 4 + i, ((last & 15) | scale >> 6 << 4) * unit,
                                      (last >> 4 | offset >> 6 << 4) * offset_unit);
  }
}

void q6_k(const Byte* block, Out out) {
  Width<6>::set_codes(joined<4>(fields<256, 4, 64>(block), fields<256, 2, 32>(block + 128)), out);
  const float unit = half_at(block + 208);
  for (int i = 0; i < 16; ++i) out.scales[i] = static_cast<int8_t>(block[192 + i]) * unit;
}

template <int Count>
void look_up(const Byte* data, Out out) {
  constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  std::ranges::transform(fields<Count, 4, 16>(data), out.codes, [&](Byte index) { return kLevels[index]; });
}

void iq4_nl(const Byte* block, Out out) {
  look_up<32>(block + 2, out);
  std::fill_n(out.scales, 2, half_at(block));
}

void iq4_xs(const Byte* block, Out out) {
  look_up<256>(block + 8, out);
  const auto scales = joined<4>(fields<8, 4, 1>(block + 4), fields<8, 2, 1>(block + 2));
  const float unit = half_at(block);
  for (int i = 0; i < 16; ++i) out.scales[i] = (scales[i / 2] - 32) * unit;
}

struct Type {
  int weights, bytes, run;
  void (*unpack)(const Byte* block, Out);
};

const std::map<std::string, Type> kTypes = {
    {"Q3_K", {256, 110, 16, q3_k}},
    {"Q4_0", {32, 18, 16, small_block<4, false>}},
    {"Q4_1", {32, 20, 32, small_block<4, true>}},
    {"Q4_K", {256, 144, 32, offset_block<4>}},
    {"Q5_0", {32, 22, 16, small_block<5, false>}},
    {"Q5_1", {32, 24, 32, small_block<5, true>}},
    {"Q5_K", {256, 176, 32, offset_block<5>}},
    {"Q6_K", {256, 210, 16, q6_k}},
    {"Q8_0", {32, 34, 16, q8_0}},
    {"IQ4_NL", {32, 18, 16, iq4_nl}},
    {"IQ4_XS", {256, 136, 16, iq4_xs}},
};

}  // namespace

void unpack_ggml_blocks(const std::string& name, const Array2<const uint8_t>& data,
                        const Array1<const int64_t>& rows, const Array2<int8_t>& codes,
                        const Array2<float>& scales, const std::optional<Array2<float>>& offsets,
                        int threads) {
  require(kTypes.contains(name), "no such type of block");
  const Type type = kTypes.at(name);
  require(offsets.has_value() == (type.run == kCodeBlock),
          "offsets must be given just for a type that has them");
  const int64_t count = length(rows), blocks = length(data, 1) / type.bytes, runs = type.weights / type.run;
  const Rows<const uint8_t> source = rows_of(data, length(data), blocks * type.bytes, "data");
  const Rows<int8_t> code_rows = rows_of(codes, count, blocks * type.weights, "codes");
  const Rows<float> scale_rows = rows_of(scales, count, blocks * runs, "scales");
  const Rows<float> offset_rows =
      offsets ? rows_of(*offsets, count, blocks * runs, "offsets") : Rows<float>{};
  require_aligned(rows, "rows");
  const std::vector<int64_t> numbers(rows.data(), rows.data() + count);  // a copy stays as it was checked
  for (int64_t number : numbers) require(number >= 0 && number < length(data), "a row lies outside the data");
  run_team(threads, {}, [&](Member& member) {
    member.share(count, [&](int64_t row) {
      for (int64_t block = 0; block < blocks; ++block) {
        type.unpack(source[numbers[row]] + block * type.bytes,
                    {code_rows[row] + block * type.weights, scale_rows[row] + block * runs,
                     offset_rows ? offset_rows[row] + block * runs : nullptr});
      }
    });
  });
}

}  // namespace foveal
