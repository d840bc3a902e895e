#include "cpu/support/scratch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <new>
#include <utility>

#include "cpu/kernels/kernels.h"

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

std::atomic<int64_t> borrowed_bytes = 0;
std::atomic<int64_t> peak_bytes = 0;
std::atomic<void (*)()> last_resort = +[] {};

KeptBlock& block_for(Use use) {
  thread_local KeptBlock blocks[static_cast<int>(Use::kCount)];
  return blocks[static_cast<int>(use)];
}

constexpr int kSizeClasses = 10;  // powers of two, up to 128 KiB
constexpr int64_t kLeastClassBytes = 256;

struct Spares {
  Memory blocks[8];
  int count = 0;
};

Spares& spares_of(int size_class) {
  thread_local Spares all[kSizeClasses];
  return all[size_class];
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

SmallMemory allocate_small(int64_t bytes) {
  const auto units = static_cast<uint64_t>(std::max<int64_t>(bytes - 1, 0) / kLeastClassBytes);
  const auto size_class = static_cast<int>(std::bit_width(units));
  if (size_class >= kSizeClasses || bytes > kMaxKeptBytes)
    return {allocate(bytes).release(), {kSizeClasses}};
  Spares& spares = spares_of(size_class);
  Memory block = spares.count > 0 ? std::move(spares.blocks[--spares.count])
                                  : allocate(kLeastClassBytes << size_class);
  return {block.release(), {size_class}};
}

void Recycle::operator()(void* memory) const {
  Memory block(memory);
  if (size_class == kSizeClasses) return;
  if (Spares& spares = spares_of(size_class); spares.count < std::ssize(spares.blocks))
    spares.blocks[spares.count++] = std::move(block);
}

void when_memory_runs_out(void (*free_some)()) { last_resort = free_some; }

void* borrow_scratch(Use use, int64_t bytes) {
  KeptBlock& block = block_for(use);
  if (!block.memory || block.bytes < bytes) {
    block = {};  // so that the old and the new memory are never both held
    block = {allocate(bytes), bytes};
  }
  block.borrowed = bytes;
  const int64_t total = borrowed_bytes += bytes;
  for (int64_t peak = peak_bytes; peak < total && !peak_bytes.compare_exchange_weak(peak, total);) {
  }
  return block.memory.get();
}

void return_scratch(Use use) {
  KeptBlock& block = block_for(use);
  borrowed_bytes -= block.borrowed;
  if (block.bytes > kMaxKeptBytes) block = {};
}

int64_t take_peak_scratch_bytes() { return peak_bytes.exchange(0); }

}  // namespace jaxconv::cpu
