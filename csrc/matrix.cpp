#include "matrix.h"

#include <sys/mman.h>

#include <algorithm>

#include "threads.h"

namespace foveal {
namespace {

constexpr size_t kSlabBytes = 64 << 20, kHugePage = 2 << 20, kSmallPage = 4 << 10;

Packed unplaced(const InstructionSet& kernels, int64_t outputs, int64_t inputs, int bits, bool rotated,
                int code_run) {
  require(std::min(outputs, inputs) >= 1 && std::max(outputs, inputs) <= 1 << 24,
          "a matrix has between 1 and 2^24 rows and columns");
  require(bits == 16 || bits == 15 || bits == 12 || bits == 8 || bits == 4 || (bits == 6 && code_run),
          "a weight has 16, 15, 12, 8 or 4 bits, or 6 if it is coded");
  require(!rotated || bits == 8, "a rotated weight has 8 bits");
  require(code_run == 0 || code_run == kChunk || code_run == kCodeBlock, "codes come in runs of 16 or 32");
  require(!code_run || (bits <= 8 && !rotated), "a coded weight has at most 8 bits, and is not rotated");
  return {.outputs = outputs,
          .inputs = inputs,
          .columns = kernels.columns,
          .bits = bits == 15 ? 16 : bits,
          .rotated = rotated ? kernels.bytes : nullptr,
          .code_run = code_run,
          .headroom = bits == 15};
}

size_t lay_out(Packed& packed, Carver carver) {
  packed.scales = carver.take<float>(packed.panels() * packed.scales_a_column() * packed.columns);
  if (packed.bits == 4 && !packed.code_run)
    packed.gains = carver.take<int16_t>(ceil_div(packed.outputs, kBand) * packed.padded_inputs());
  packed.values = carver.take<int16_t>(packed.panels() * packed.panel_words());
  return carver.used();
}

int signed_field(int16_t word, int bits, int index) {
  return static_cast<int16_t>(word << (16 - bits * (index + 1))) >> (16 - bits);
}

// The integer that a narrow matrix holds at one place.
int widened(const Packed& packed, int64_t output, int64_t input) {
  const int lanes = packed.columns / 2, half = output / lanes % 2, fields = 16 / packed.bits;
  if (packed.code_run) {
    const int16_t* words = packed.block_values(output / packed.columns, input) + output % lanes * 2;
    const int16_t* header = words + half * packed.columns;
    int16_t code = 0;
    for (const auto [line, shift, mask] : code_pieces(packed.bits, input % kCodeBlock / 2 * 2 + half))
      code |= static_cast<uint16_t>(words[line * packed.columns + input % 2]) << shift & mask;
    const int multiplier = header[packed.has_offsets() ? 0 : input / kChunk % 2];
    return ((code * multiplier + 0x4000) >> 15) + (packed.has_offsets() ? header[1] : 0);
  }
  if (packed.bits == 12) {
    const int64_t panel = output / packed.columns, word = output % lanes * 2 + input % 2;
    const int16_t high = packed.high_plane(panel, 0)[input / 2 * packed.columns + word];
    const int16_t low = packed.low_plane(panel, 0)[input / 4 * packed.columns + word];
    return signed_field(high, 8, half) * 16 + (signed_field(low, 4, input / 2 % 2 * 2 + half) & 0xf);
  }
  const int16_t* words = packed.span_values(output / packed.columns, input) + output % lanes * 2 + input % 2;
  const int index = input % kSpan / 2 * 2 + half;
  const int code = signed_field(words[(1 + index / fields) * packed.columns], packed.bits, index % fields);
  return code * signed_field(words[0], 8, half) * (packed.gains ? packed.band_gains(output)[input] : 1);
}

}  // namespace

std::shared_ptr<std::byte> Slabs::take(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (used_ + bytes > size_) {
    const size_t size = std::max(kSlabBytes, bytes) + kHugePage;
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    slab_.reset(static_cast<std::byte*>(memory), [size](std::byte* slab) { munmap(slab, size); });
    size_ = size;
    used_ = touched_ = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  }
  used_ += bytes;
  taken_ += bytes;
  touch_pages();
  return {slab_, slab_.get() + used_ - bytes};
}

// Clearing fresh pages takes longer than packing them, and threads that pack one matrix would all wait for
// the same page. So each touches a page of its own beforehand. That also spreads the weights over the
// threads' NUMA nodes.
void Slabs::touch_pages() {
  if (threads_ == 1 || used_ <= touched_ || taken_ < threads_ * kHugePage) return;
  const size_t first = touched_,
               pages = std::min<size_t>(round_up(ceil_div(used_ - first, kHugePage), threads_),
                                        (size_ - first) / kHugePage);
  touched_ += pages * kHugePage;
  run_team(threads_, {}, [&](Member& member) {
    member.share(pages, [&](int64_t page) {
      std::byte* start = slab_.get() + first + page * kHugePage;
      // Earlier matrices may lie here already, so this writes what it finds.
      for (size_t offset = 0; offset < kHugePage; offset += kSmallPage)
        __atomic_fetch_or(reinterpret_cast<char*>(start + offset), 0, __ATOMIC_RELAXED);
    });
  });
}

Matrix::Matrix(const InstructionSet& kernels, Slabs& slabs, int64_t outputs, int64_t inputs, int bits,
               bool rotated, int code_run)
    : kernels_(kernels), packed_(unplaced(kernels, outputs, inputs, bits, rotated, code_run)) {
  memory_ = slabs.take(lay_out(packed_, Carver()));
  lay_out(packed_, Carver(memory_.get()));
}

Matrix::Matrix(const std::vector<Matrix>& parts) : kernels_(parts.at(0).kernels_) {
  struct Stack {
    std::vector<Matrix> matrices;
    std::vector<Packed> packed;
  };
  const auto stack = std::make_shared<Stack>(Stack{parts, {}});
  int64_t outputs = 0;
  for (const Matrix& part : parts) {
    const Packed& own = part.packed_;
    require(&part.kernels_ == &kernels_ && own.inputs == parts[0].packed_.inputs && !own.rotated &&
                !own.parts && outputs % own.columns == 0,
            "a stack takes plain or coded parts of one width, each of which starts a panel");
    outputs += own.outputs;
    stack->packed.push_back(own);
  }
  packed_ = unplaced(kernels_, outputs, parts[0].packed_.inputs, 8, false, 0);  // it runs as a narrow one
  packed_.parts = stack->packed.data();
  memory_ = {stack, nullptr};
}

size_t Matrix::bytes(const InstructionSet& kernels, int64_t outputs, int64_t inputs, int bits, bool rotated,
                     int code_run) {
  Packed packed = unplaced(kernels, outputs, inputs, bits, rotated, code_run);
  return lay_out(packed, Carver());
}

void Matrix::write_rows(int64_t first, const Array2<const float>& rows, int threads) {
  const int64_t count = length(rows);
  require(first >= 0 && first <= packed_.outputs - count, "the rows lie outside the matrix");
  require(
      packed_.bits == 16 || (first % kBand == 0 && (count % kBand == 0 || first + count == packed_.outputs)),
      "narrow rows must come in whole bands");
  require(!packed_.code_run && !packed_.parts, "a coded or stacked matrix takes no floats");
  const Rows<const float> source = rows_of(rows, count, packed_.inputs, "rows");
  run_team(threads, {}, [&](Member& member) { kernels_.pack(packed_, source, first, count, member); });
}

void Matrix::write_codes(int64_t first, const Array2<const int8_t>& codes, const Array2<const float>& scales,
                         const std::optional<Array2<const float>>& offsets, int threads) {
  require(packed_.code_run && offsets.has_value() == packed_.has_offsets(),
          "only a coded matrix takes codes, and offsets just for runs of 32");
  const int64_t count = length(codes), runs = ceil_div(packed_.inputs, packed_.code_run);
  require(first >= 0 && first <= packed_.outputs - count, "the rows lie outside the matrix");
  const CodedRows source{rows_of(codes, count, packed_.inputs, "codes"),
                         rows_of(scales, count, runs, "scales"),
                         offsets ? rows_of(*offsets, count, runs, "offsets") : Rows<const float>{}};
  run_team(threads, {}, [&](Member& member) { kernels_.pack_codes(packed_, source, first, count, member); });
}

void Matrix::read_rows(const Array1<const int64_t>& indices, const Array2<float>& output) const {
  const Rows<float> out = rows_of(output, length(indices), packed_.inputs, "output");
  require_aligned(indices, "indices");
  require(!packed_.rotated && !packed_.parts, "a rotated or stacked matrix can only be multiplied");
  const int64_t columns = packed_.columns;
  for (int64_t row = 0; row < length(indices); ++row) {
    const int64_t index = indices(row);
    require(index >= 0 && index < packed_.outputs, "an index lies outside the matrix");
    const int16_t* values = packed_.panel_values(index / columns) + index % columns * 2;
    const float* scales = packed_.panel_scales(index / columns) + index % columns;
    for (int64_t i = 0; i < packed_.inputs; ++i) {
      const int value = packed_.bits == 16 ? values[i / 2 * 2 * columns + i % 2] : widened(packed_, index, i);
      out[row][i] = value * scales[i / kGroup * columns];
    }
  }
}

}  // namespace foveal
