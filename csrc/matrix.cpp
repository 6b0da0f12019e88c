#include "matrix.h"

#include <sys/mman.h>

#include <algorithm>

#include "threads.h"

namespace foveal {

std::shared_ptr<std::byte> Slabs::take(size_t bytes) {
  constexpr size_t kSlabBytes = 64 << 20, kHugePage = 2 << 20;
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
    used_ = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  }
  used_ += bytes;
  return {slab_, slab_.get() + used_ - bytes};
}

Matrix::Matrix(const InstructionSet& kernels, Slabs& slabs, int64_t outputs, int64_t inputs)
    : kernels_(kernels), packed_{.outputs = outputs, .inputs = inputs, .columns = kernels.columns} {
  require(std::min(outputs, inputs) >= 1 && std::max(outputs, inputs) <= 1 << 24,
          "a matrix has between 1 and 2^24 rows and columns");
  const auto lay_out = [&](Carver carver) {
    const int64_t padded_outputs = packed_.panels() * packed_.columns;
    packed_.scales = carver.take<float>(padded_outputs * packed_.groups());
    packed_.values = carver.take<int16_t>(padded_outputs * packed_.padded_inputs());
    return carver.used();
  };
  memory_ = slabs.take(lay_out(Carver()));
  lay_out(Carver(memory_.get()));
}

void Matrix::write_rows(int64_t first, const Array2<const float>& rows, int threads) {
  const int64_t count = length(rows);
  require(first >= 0 && first <= packed_.outputs - count, "the rows lie outside the matrix");
  const Rows<const float> source = rows_of(rows, count, packed_.inputs, "rows");
  run_team(threads, {}, [&](Member& member) { kernels_.pack(packed_, source, first, count, member); });
}

void Matrix::read_rows(const Array1<const int64_t>& indices, const Array2<float>& output) const {
  const Rows<float> out = rows_of(output, length(indices), packed_.inputs, "output");
  const int64_t columns = packed_.columns;
  for (int64_t row = 0; row < length(indices); ++row) {
    const int64_t index = indices(row);
    require(index >= 0 && index < packed_.outputs, "an index lies outside the matrix");
    const int16_t* values = packed_.panel_values(index / columns) + index % columns * 2;
    const float* scales = packed_.panel_scales(index / columns) + index % columns;
    for (int64_t i = 0; i < packed_.inputs; ++i) {
      out[row][i] = values[i / 2 * 2 * columns + i % 2] * scales[i / kGroup * columns];
    }
  }
}

}  // namespace foveal
