#include "cpu/runtime/large_blocks.h"

#include <cstdlib>

#if defined(__GLIBC__) && defined(__LP64__)

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "cpu/runtime/imports.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

constexpr size_t kAlignment = 64;  // of XLA's buffers
constexpr size_t kLargeBytes = 128 << 10;
constexpr size_t kHugePageBytes = 4 << 20;
constexpr size_t kWorthWaitingBytes = 32 << 20;

// Holds up to kBudget, or twice its largest block, so that two programs can take turns.
//
// It grows only for a size that would have found its block, had that been kept. For any other, it
// first frees as much as is asked for. Such a block stays in the list without its memory.
class Cache {
 public:
  Cache() { blocks_.reserve(kMaxBlocks + 1); }

  // Null if no block fits.
  void* take(size_t bytes) {
    std::unique_lock lock(mutex_);
    ++requests_;
    // XLA announces a step's results just before it frees the step's block. Waiting for that costs
    // far less than the page faults of a second block would.
    if (bytes >= kWorthWaitingBytes && has_come_back(bytes)) {
      returned_.wait_for(lock, std::chrono::milliseconds(4),
                         [&] { return best_fit(bytes) != blocks_.end(); });
    }
    auto block = best_fit(bytes);
    if (block == blocks_.end()) block = freed_block(bytes);
    void* memory = nullptr;
    if (block == blocks_.end()) {
      free_oldest(bytes, kSmallBudget);
    } else {
      memory = block->memory;
      blocks_.erase(block);
    }
    shrink(memory ? 0 : bytes);
    return memory;
  }

  // A block beyond the budget is kept only from the second time, so a single array is not.
  void give(void* memory, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const bool repeats = has_come_back(bytes);
    if (bytes >= kWorthWaitingBytes && !repeats) sizes_[sizes_seen_++ % std::size(sizes_)] = bytes;
    if (!keeps_ || (bytes > kBudget && !repeats)) return std::free(memory);
    blocks_.push_back({memory, bytes, requests_});
    shrink(0);
    returned_.notify_all();
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    free_oldest(SIZE_MAX, 0);
  }

  bool set_keeping(bool keeps) {
    const std::scoped_lock lock(mutex_);
    if (!keeps) free_oldest(SIZE_MAX, 0);
    return keeps_.exchange(keeps);
  }

  size_t bytes() {
    const std::scoped_lock lock(mutex_);
    return held();
  }

  bool keeps() const { return keeps_; }
  std::mutex& mutex() { return mutex_; }

 private:
  static constexpr size_t kBudget = 256 << 20;
  static constexpr size_t kSmallBudget = 16 << 20;  // for sizes that have not recurred
  static constexpr size_t kMaxBlocks = 512;
  static constexpr uint64_t kMaxAge = 4096;  // in requests

  struct Block {
    void* memory;
    size_t bytes;
    uint64_t time;
  };

  // What gets a block may keep it for long, so little of it may be wasted.
  static bool serves(size_t block, size_t bytes) {
    return block >= bytes && block / 5 * 4 <= bytes;
  }

  // The most recent of the smallest, which the processor's caches may still hold.
  std::vector<Block>::iterator best_fit(size_t bytes) {
    auto best = blocks_.end();
    for (auto each = blocks_.begin(); each != blocks_.end(); ++each) {
      const bool is_better = best == blocks_.end() || each->bytes <= best->bytes;
      if (each->memory && serves(each->bytes, bytes) && is_better) best = each;
    }
    return best;
  }

  std::vector<Block>::iterator freed_block(size_t bytes) {
    return std::ranges::find_if(
        blocks_, [&](const Block& block) { return !block.memory && serves(block.bytes, bytes); });
  }

  void free_oldest(size_t bytes, size_t spared) {
    const size_t before = held();
    size_t freed = 0;
    for (Block& block : blocks_) {
      if (freed >= bytes || before - freed <= spared) return;
      if (block.memory) freed += block.bytes;
      std::free(std::exchange(block.memory, nullptr));
    }
  }

  bool has_come_back(size_t bytes) const {
    return std::ranges::any_of(sizes_, [&](size_t size) { return serves(size, bytes); });
  }

  size_t total() const {
    size_t sum = 0;
    for (const Block& block : blocks_) sum += block.bytes;
    return sum;
  }

  size_t held() const {
    size_t sum = 0;
    for (const Block& block : blocks_) sum += block.memory ? block.bytes : 0;
    return sum;
  }

  // Frees the oldest blocks, until a new one of that size would have room.
  void shrink(size_t incoming) {
    for (; !blocks_.empty(); blocks_.erase(blocks_.begin())) {
      const size_t largest = std::max(std::ranges::max(blocks_, {}, &Block::bytes).bytes, incoming);
      const bool has_room =
          total() + incoming <= std::max(kBudget, 2 * largest) && blocks_.size() <= kMaxBlocks;
      if (has_room && requests_ - blocks_.front().time <= kMaxAge) return;
      std::free(blocks_.front().memory);
    }
  }

  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<Block> blocks_;  // the oldest first
  size_t sizes_[16] = {};      // of the last very large ones that came back
  size_t sizes_seen_ = 0;
  uint64_t requests_ = 0;
  std::atomic<bool> keeps_ = false;
};

// It is never destroyed, since XLA's threads outlive this library's destructors.
Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

int allocate_anew(void** result, size_t alignment, size_t bytes) {
  const int error = posix_memalign(result, alignment, bytes);
  if (error != ENOMEM) return error;
  cache().clear();
  return posix_memalign(result, alignment, bytes);
}

int allocate_into(void** result, size_t alignment, size_t bytes) {
  if (bytes < kLargeBytes || alignment > kAlignment || !cache().keeps())
    return allocate_anew(result, alignment, bytes);
  if (void* kept = cache().take(bytes)) {
    *result = kept;
    return 0;
  }
  const int error = allocate_anew(result, kAlignment, bytes);
  if (error == 0 && bytes >= kHugePageBytes) {
    madvise(at<void>(page_of(reinterpret_cast<uintptr_t>(*result))), bytes, MADV_HUGEPAGE);
  }
  return error;
}

void* allocate(size_t alignment, size_t bytes) {
  if (alignment < sizeof(void*)) return std::aligned_alloc(alignment, bytes);
  void* memory = nullptr;
  return allocate_into(&memory, alignment, bytes) == 0 ? memory : nullptr;
}

// It asks the allocator for the size. A table of our own would go stale if others freed a block.
void release(void* memory) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(memory) % kAlignment == 0;
  const size_t bytes = memory && is_aligned ? malloc_usable_size(memory) : 0;
  bytes >= kLargeBytes ? cache().give(memory, bytes) : std::free(memory);
}

void* library_of(const char* function) {
  Dl_info found{};
  return dladdr(dlsym(RTLD_DEFAULT, function), &found) != 0 ? found.dli_fbase : nullptr;
}

bool redirect(const Imports& imports) {
  const auto address = [](auto* function) { return reinterpret_cast<void*>(function); };
  const bool has_posix = imports.redirect("posix_memalign", address(allocate_into));
  const bool has_standard = imports.redirect("aligned_alloc", address(allocate));
  return (has_posix || has_standard) && imports.redirect("free", address(release));
}

}  // namespace

std::string_view keep_large_blocks(std::string_view folder) {
  if (library_of("malloc_usable_size") != library_of("posix_memalign")) {
    return "the process's allocator cannot tell a block's size";
  }
  static const int registered =
      pthread_atfork([] { cache().mutex().lock(); }, [] { cache().mutex().unlock(); },
                     [] { cache().mutex().unlock(); });
  struct Search {
    std::string_view folder;
    bool has_found = false;
  } search{folder};
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* data) {
    auto& [prefix, has_found] = *static_cast<Search*>(data);
    if (std::string_view(library->dlpi_name).starts_with(prefix)) {
      has_found |= redirect(Imports(*library));
    }
    return 0;
  };
  when_memory_runs_out([] { cache().clear(); });
  if (registered == 0) dl_iterate_phdr(visit, &search);
  return search.has_found ? "" : "jaxlib's allocations cannot be redirected";
}

bool set_keeping(bool keeps) { return cache().set_keeping(keeps); }

int64_t kept_bytes() { return static_cast<int64_t>(cache().bytes()); }

}  // namespace jaxconv::cpu

#else

std::string_view jaxconv::cpu::keep_large_blocks(std::string_view /*folder*/) {
  return "the C library is not glibc";
}

bool jaxconv::cpu::set_keeping(bool /*keeps*/) { return false; }

int64_t jaxconv::cpu::kept_bytes() { return 0; }

#endif
