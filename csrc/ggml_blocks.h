// Unpacks the blocks of GGUF's quantised types into signed codes, with their scales and offsets.
#pragma once

#include <optional>
#include <string>

#include "arrays.h"

namespace foveal {

// Fills a row of `codes` and `scales` from each of the numbered `rows` of `data`. A type with offsets has a
// scale and an offset for each 32 codes, and any other has a scale for each 16.
void unpack_ggml_blocks(const std::string& type, const Array2<const uint8_t>& data,
                        const Array1<const int64_t>& rows, const Array2<int8_t>& codes,
                        const Array2<float>& scales, const std::optional<Array2<float>>& offsets,
                        int threads);

}  // namespace foveal
