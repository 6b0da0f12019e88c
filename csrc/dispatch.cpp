#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace foveal {

namespace avx2 {
extern const InstructionSet kInstructionSet;
}
namespace avx512 {
extern const InstructionSet kInstructionSet;
}
namespace winograd {
extern const InstructionSet kInstructionSet;
}
namespace winograd_avx2 {
extern const InstructionSet kInstructionSet;
}
namespace neon {
extern const InstructionSet kInstructionSet;
}
namespace portable {
extern const InstructionSet kInstructionSet;
}
namespace amx {
extern const ByteKernels kByteKernels;
}
namespace avxvnni {
extern const ByteKernels kByteKernels;
}
namespace neondot {
extern const ByteKernels kByteKernels;
}

namespace {

#ifdef FOVEAL_HAS_AVXVNNI
bool has_avxvnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#endif

#ifdef FOVEAL_HAS_AMX
// Linux lends the tile registers only to a process that asks.
bool may_use_amx() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 3) == 3 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

#ifdef FOVEAL_HAS_NEONDOT
bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has;
#else
  return false;
#endif
}
#endif

#ifdef FOVEAL_HAS_AVX2
// Two of AMD's four vector pipes add but do not multiply, which is what Winograd's tile gains from.
void add_both_tiles(std::vector<InstructionSet>& sets, const InstructionSet& plain,
                    const InstructionSet& crossed) {
  const bool has_spare_adders = __builtin_cpu_is("amd");
  sets.push_back(has_spare_adders ? crossed : plain);
  sets.push_back(has_spare_adders ? plain : crossed);
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef FOVEAL_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
#ifdef FOVEAL_HAS_AMX
    if (may_use_amx()) sets.push_back(extended(avx512::kInstructionSet, "amx", amx::kByteKernels));
#endif
    add_both_tiles(sets, avx512::kInstructionSet, winograd::kInstructionSet);
  }
#endif
#ifdef FOVEAL_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef FOVEAL_HAS_AVXVNNI
    if (has_avxvnni()) sets.push_back(extended(avx2::kInstructionSet, "avxvnni", avxvnni::kByteKernels));
#endif
    add_both_tiles(sets, avx2::kInstructionSet, winograd_avx2::kInstructionSet);
  }
#endif
#ifdef FOVEAL_HAS_NEON
  if (has_dot_product()) sets.push_back(extended(neon::kInstructionSet, "neondot", neondot::kByteKernels));
  sets.push_back(neon::kInstructionSet);
#endif
#ifdef FOVEAL_HAS_PORTABLE
  sets.push_back(portable::kInstructionSet);
#endif
  return sets;
}

}  // namespace

std::vector<const InstructionSet*> supported_instruction_sets() {
  static const auto& sets = *new std::vector(detect());  // never freed, as threads may outlive main
  std::vector<const InstructionSet*> pointers;
  for (const InstructionSet& set : sets) pointers.push_back(&set);
  return pointers;
}

}  // namespace foveal
