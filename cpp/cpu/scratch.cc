#include "cpu/scratch.h"

#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/kernels/kernels.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kMaxKeptBytes = int64_t{64} << 20;

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

struct Block {
  std::unique_ptr<void, Free> memory;
  int64_t bytes = 0;
};

Block& block_for(Use use) {
  thread_local Block blocks[static_cast<int>(Use::kCount)];
  return blocks[static_cast<int>(use)];
}

}  // namespace

void* borrow_scratch(Use use, int64_t bytes) {
  Block& block = block_for(use);
  const int64_t needed = round_up(bytes, kMaxVectorBytes) + kMaxVectorBytes;
  if (block.bytes < needed) {
    block = {};
    block.memory.reset(std::aligned_alloc(kMaxVectorBytes, needed));
    if (!block.memory) throw std::bad_alloc();
    block.bytes = needed;
  }
  return block.memory.get();
}

void return_scratch(Use use) {
  if (Block& block = block_for(use); block.bytes > kMaxKeptBytes) block = {};
}

}  // namespace jaxconv::cpu
