#include "dispatch.h"

namespace foveal {

namespace avx2 {
extern const InstructionSet kInstructionSet;
}
namespace avx512 {
extern const InstructionSet kInstructionSet;
}
namespace neon {
extern const InstructionSet kInstructionSet;
}
namespace portable {
extern const InstructionSet kInstructionSet;
}

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#ifdef FOVEAL_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    sets.push_back(&avx512::kInstructionSet);
  }
#endif
#ifdef FOVEAL_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2::kInstructionSet);
#endif
#ifdef FOVEAL_HAS_NEON
  sets.push_back(&neon::kInstructionSet);
#endif
#ifdef FOVEAL_HAS_PORTABLE
  sets.push_back(&portable::kInstructionSet);
#endif
  return sets;
}

}  // namespace foveal
