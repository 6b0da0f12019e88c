// Arrays as Python passes them, and the checks that keep a kernel inside them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>

#include "ops.h"

namespace foveal {

namespace nb = nanobind;

template <class T>
using Array1 = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Array2 = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <class Array>
int64_t length(const Array& array, int axis = 0) {
  return static_cast<int64_t>(array.shape(axis));
}

template <class T>
Rows<T> rows_of(const Array2<T>& array, int64_t rows, int64_t width, const char* name) {
  if (length(array) != rows || length(array, 1) != width) {
    throw std::invalid_argument(std::string(name) + " must have the shape [" + std::to_string(rows) + ", " +
                                std::to_string(width) + "]");
  }
  if (rows > 0 && width > 1 && array.stride(1) != 1) {
    throw std::invalid_argument(std::string(name) + " must have contiguous rows");
  }
  return {array.data(), array.stride(0)};
}

}  // namespace foveal
