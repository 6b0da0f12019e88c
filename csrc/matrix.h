// A weight matrix in its packed form, and the memory that holds it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "arrays.h"

namespace foveal {

// Hands out zeroed memory from huge pages. Decoding streams every weight once a token, and on small
// pages would wait for address translation. A slab is unmapped when its last matrix goes.
class Slabs {
 public:
  explicit Slabs(int threads = 1) : threads_(threads) {}

  std::shared_ptr<std::byte> take(size_t bytes);

 private:
  void touch_pages();

  const int threads_;
  std::shared_ptr<std::byte> slab_;
  size_t used_ = 0, touched_ = 0, size_ = 0;  // within the slab
  size_t taken_ = 0;                          // from all slabs
};

class Matrix {
 public:
  Matrix(const InstructionSet& kernels, Slabs& slabs, int64_t outputs, int64_t inputs, int bits, bool rotated,
         int code_run);
  // One part below another, sharing their memory. All but the last must end with a panel.
  explicit Matrix(const std::vector<Matrix>& parts);

  static size_t bytes(const InstructionSet& kernels, int64_t outputs, int64_t inputs, int bits, bool rotated,
                      int code_run);

  // Rows arrive in pieces, so that a large matrix is never held in float32. Narrow ones come in whole bands.
  void write_rows(int64_t first, const Array2<const float>& rows, int threads);
  // Each row may be written only once.
  void write_codes(int64_t first, const Array2<const int8_t>& codes, const Array2<const float>& scales,
                   const std::optional<Array2<const float>>& offsets, int threads);
  void read_rows(const Array1<const int64_t>& indices, const Array2<float>& output) const;

  const InstructionSet& kernels() const { return kernels_; }
  const Packed& packed() const { return packed_; }
  const std::shared_ptr<std::byte>& memory() const { return memory_; }

 private:
  const InstructionSet& kernels_;
  Packed packed_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace foveal
