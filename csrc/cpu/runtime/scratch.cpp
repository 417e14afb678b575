#include "cpu/runtime/scratch.hpp"

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace mixprec::cpu {
namespace {

struct ScratchBlock {
  std::unique_ptr<void, decltype([](void* memory) { std::free(memory); })> memory;
  size_t bytes = 0;
};

thread_local struct {
  std::vector<ScratchBlock> blocks;
  size_t taken = 0;
} scratch;

}  // namespace

void* take_scratch(size_t bytes) {
  auto& [blocks, taken] = scratch;
  if (taken == blocks.size()) blocks.emplace_back();
  ScratchBlock& block = blocks[taken];
  if (block.bytes < bytes) {
    void* const memory = std::aligned_alloc(64, (bytes + 63) / 64 * 64);
    if (!memory) throw std::bad_alloc();
    block.memory.reset(memory);
    block.bytes = bytes;
  }
  ++taken;
  return block.memory.get();
}

void give_back_scratch() noexcept { --scratch.taken; }

}  // namespace mixprec::cpu
