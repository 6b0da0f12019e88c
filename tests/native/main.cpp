// Tests every instruction set that this processor runs. The arguments name sets that must be among them.
#include <algorithm>
#include <cstdio>
#include <map>
#include <set>

#include "dispatch.h"
#include "harness.h"
#include "inputs.h"

namespace foveal::amx_model {
extern const ByteKernels kByteKernels;
}
namespace foveal::avxvnni_model {
extern const ByteKernels kByteKernels;
}

namespace foveal::winograd_model {
extern const InstructionSet kInstructionSet;
}

namespace foveal::testing {
namespace {

int passed = 0, failed = 0;

// The processor's own, and those whose new instructions are modelled on top of one that it has.
std::vector<InstructionSet> sets_to_test() {
  std::vector<InstructionSet> sets;
  for (const InstructionSet* kernels : supported_instruction_sets()) {
    sets.push_back(*kernels);
#ifdef FOVEAL_HAS_AMX_MODEL
    const std::string name = kernels->name;
    if (name == "avx512") sets.push_back(extended(*kernels, "amx-model", amx_model::kByteKernels));
    if (name == "avx2") sets.push_back(extended(*kernels, "avxvnni-model", avxvnni_model::kByteKernels));
#endif
  }
  sets.push_back(winograd_model::kInstructionSet);
  return sets;
}

}  // namespace

const InstructionSet* plain_twin(const InstructionSet& kernels) {
  const std::map<std::string, std::string> twins{
      {"winograd", "avx512"}, {"winograd_avx2", "avx2"}, {"winograd_model", "portable"}};
  if (!twins.contains(kernels.name)) return nullptr;
  for (const InstructionSet* each : supported_instruction_sets()) {
    if (each->name == twins.at(kernels.name)) return each;
  }
  return nullptr;
}

void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED: %s\n", what.c_str());
}

}  // namespace foveal::testing

int main(int count, char** arguments) {
  using namespace foveal::testing;
  test_team();
  std::vector<std::string> tested;
  std::set<decltype(foveal::InstructionSet::linear)> bases;
  for (const foveal::InstructionSet& kernels : sets_to_test()) {
    std::printf("Testing %s\n", kernels.name);
    std::fflush(stdout);
    generator.seed();  // so that a set meets the same inputs whatever others the processor has
    if (bases.insert(kernels.linear).second) {  // an extension shares all else with its base
      test_linear(kernels);
      test_head(kernels);
      test_attention(kernels);
      test_paged_attention(kernels);
      test_layer_kinds(kernels);
    }
    generator.seed();
    test_rotated(kernels);
    if (kernels.bytes->attention) test_byte_attention(kernels);
    tested.push_back(kernels.name);
  }
  for (int i = 1; i < count; ++i) {
    expect(std::count(tested.begin(), tested.end(), arguments[i]),
           std::string(arguments[i]) + " is available");
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
