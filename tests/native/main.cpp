// Tests every instruction set that this processor runs. The arguments name sets that must be among them.
#include <algorithm>
#include <cstdio>

#include "dispatch.h"
#include "harness.h"

namespace foveal::testing {
namespace {
int passed = 0, failed = 0;
}

void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED: %s\n", what.c_str());
}

}  // namespace foveal::testing

int main(int count, char** arguments) {
  using namespace foveal::testing;
  std::vector<std::string> tested;
  for (const foveal::InstructionSet* kernels : foveal::supported_instruction_sets()) {
    std::printf("Testing %s\n", kernels->name);
    std::fflush(stdout);
    test_linear(*kernels);
    test_attention(*kernels);
    test_paged_attention(*kernels);
    tested.push_back(kernels->name);
  }
  for (int i = 1; i < count; ++i) {
    expect(std::count(tested.begin(), tested.end(), arguments[i]),
           std::string(arguments[i]) + " is available");
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
