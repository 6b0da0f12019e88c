// Checks, and a team whose every buffer is an allocation of exactly the size that the kernel asked for.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "ops.h"
#include "pool.h"

namespace foveal::testing {

void test_linear(const InstructionSet&);
void test_rotated(const InstructionSet&);
void test_attention(const InstructionSet&);
void test_byte_attention(const InstructionSet&);
void test_head(const InstructionSet&);
void test_team();
void test_paged_attention(const InstructionSet&);
void test_layer_kinds(const InstructionSet&);

// The set with the same vectors and the plain int16 tile, if `kernels` has Winograd's. They must agree to the
// bit.
const InstructionSet* plain_twin(const InstructionSet& kernels);

// Counts a check, and prints it if it fails.
void expect(bool holds, const std::string& what);

inline std::string label(const std::string& name, std::initializer_list<int64_t> sizes) {
  std::string text = name;
  for (int64_t size : sizes) text.append(" ").append(std::to_string(size));
  return text;
}

// Filled with ones, which read as NaN, so that a result that depends on stale memory shows.
inline std::shared_ptr<std::byte> stale_memory(size_t bytes) {
  constexpr std::align_val_t kAlignment{64};
  void* memory = std::memset(operator new(bytes, kAlignment), 0xff, bytes);
  return {static_cast<std::byte*>(memory), [](std::byte* p) { operator delete(p, kAlignment); }};
}

class Threads {
 public:
  Threads(int count, ScratchSize scratch) : shared_(stale_memory(scratch.shared)) {
    for (int i = 0; i < count; ++i) own_.push_back(stale_memory(scratch.each));
  }

  void run(const std::function<void(Member&)>& work) const {
    std::vector<std::byte*> own;
    for (const auto& memory : own_) own.push_back(memory.get());
    Team team(own, shared_.get());
    thread_local Pool pool;
    pool.run(team, own.size(), work);
  }

 private:
  std::shared_ptr<std::byte> shared_;
  std::vector<std::shared_ptr<std::byte>> own_;
};

}  // namespace foveal::testing
