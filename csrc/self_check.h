// Some 8-bit tiles have only run on a model or an emulator, so each proves itself before its first use.
#pragma once

#include "ops.h"

namespace foveal {

// Whether the set's 8-bit tile gives exactly the sums that portable code does, at every height.
bool multiplies_bytes_rightly(const InstructionSet& kernels);

}  // namespace foveal
