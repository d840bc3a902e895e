#include "cpu/support/scratch.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>

namespace jaxconv::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kMaxKeptBytes = -1;  // a larger block from an earlier call would hide an overrun
#else
constexpr int64_t kMaxKeptBytes = int64_t{64} << 20;
#endif

struct KeptBlock {
  Memory memory;
  int64_t bytes = 0;
  int64_t borrowed = 0;
};

// Threads that all write one count wait for each other, so nothing is counted until it is asked
// for.
std::atomic<bool> is_counting = false;
std::atomic<int64_t> borrowed_bytes = 0;
std::atomic<int64_t> peak_bytes = 0;
std::atomic<void (*)()> last_resort = +[] {};

KeptBlock& block_for(Use use) {
  thread_local KeptBlock blocks[static_cast<int>(Use::kCount)];
  return blocks[static_cast<int>(use)];
}

}  // namespace

Memory allocate(int64_t bytes) {
  const size_t padded = round_up(bytes, kMaxVectorBytes) + kMaxVectorBytes;
  void* memory = std::aligned_alloc(kMaxVectorBytes, padded);
  if (!memory) {
    last_resort.load()();
    memory = std::aligned_alloc(kMaxVectorBytes, padded);
  }
  if (!memory) throw std::bad_alloc();
  return Memory(memory);
}

void when_memory_runs_out(void (*free_some)()) { last_resort = free_some; }

void* borrow_scratch(Use use, int64_t bytes) {
  KeptBlock& block = block_for(use);
  if (!block.memory || block.bytes < bytes) {
    block = {};  // so that the old and the new memory are never both held
    block = {allocate(bytes), bytes};
  }
  if (!is_counting.load(std::memory_order_relaxed)) return block.memory.get();
  block.borrowed = bytes;
  const int64_t total = borrowed_bytes += bytes;
  for (int64_t peak = peak_bytes; peak < total && !peak_bytes.compare_exchange_weak(peak, total);) {
  }
  return block.memory.get();
}

void return_scratch(Use use) {
  KeptBlock& block = block_for(use);
  if (block.borrowed > 0) borrowed_bytes -= std::exchange(block.borrowed, 0);
  if (block.bytes > kMaxKeptBytes) block = {};
}

int64_t take_peak_scratch_bytes() {
  is_counting = true;
  return peak_bytes.exchange(0);
}

}  // namespace jaxconv::cpu
