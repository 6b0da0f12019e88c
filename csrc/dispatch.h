// Which instruction sets this processor can run.
#pragma once

#include <vector>

#include "ops.h"

namespace foveal {

// The best comes first.
std::vector<const InstructionSet*> supported_instruction_sets();

// The kernels of `base`, with another 8-bit tile.
inline InstructionSet extended(InstructionSet base, const char* name, const ByteKernels& bytes) {
  base.name = name;
  base.bytes = &bytes;
  return base;
}

}  // namespace foveal
