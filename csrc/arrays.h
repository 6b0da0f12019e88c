// Arrays as Python passes them, and the checks that keep a kernel inside them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ops.h"

namespace foveal {

namespace nb = nanobind;

template <class T>
using Array1 = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Array2 = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

// A broadcast array has any number of rows for nothing. Within these bounds, no count of tasks, offset or
// size of scratch memory can overflow.
constexpr int64_t kMaxRows = int64_t{1} << 31;
constexpr int kMaxHeads = 4096;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline void require(bool holds, const char* name, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(name) + " must " + rule);
}

template <class Array>
int64_t length(const Array& array, int axis = 0) {
  return static_cast<int64_t>(array.shape(axis));
}

template <class Array>
void require_aligned(const Array& array, const char* name) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array.data());
  require(array.size() == 0 || address % array.itemsize() == 0, name, "be aligned");
}

// The rows may lie any distance apart and in either order, but those that a kernel writes may not overlap.
template <class T>
Rows<T> rows_of(const Array2<T>& array, int64_t rows, int64_t width, const char* name) {
  if (length(array) != rows || length(array, 1) != width) {
    throw std::invalid_argument(std::string(name) + " must have the shape [" + std::to_string(rows) + ", " +
                                std::to_string(width) + "]");
  }
  require(rows <= kMaxRows, name, "have at most 2^31 rows");
  require(rows == 0 || width <= 1 || array.stride(1) == 1, name, "have contiguous rows");
  require(std::is_const_v<T> || rows <= 1 || std::abs(array.stride(0)) >= width, name,
          "have rows that do not overlap");
  require_aligned(array, name);
  return {array.data(), array.stride(0)};
}

}  // namespace foveal
