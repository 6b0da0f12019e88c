// Which instruction sets this processor can run.
#pragma once

#include <vector>

#include "ops.h"

namespace foveal {

// The best comes first.
std::vector<const InstructionSet*> supported_instruction_sets();

}  // namespace foveal
