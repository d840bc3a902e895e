// Scratch memory that each thread keeps between calls, so that a call takes no page faults.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

namespace jaxconv::cpu {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

// The memory is aligned to a vector, usable for one vector past its end, and holds stale values.
using Memory = std::unique_ptr<void, Free>;
Memory allocate(int64_t bytes);

// `allocate` calls this before it gives up.
void when_memory_runs_out(void (*free_some)());

// The most that all threads together have borrowed at one time, since the last call.
int64_t take_peak_scratch_bytes();

// Each thread keeps a few small blocks of each size, since `allocate` takes the allocator's lock.
struct Recycle {
  int size_class = 0;
  void operator()(void* memory) const;
};

using SmallMemory = std::unique_ptr<void, Recycle>;
SmallMemory allocate_small(int64_t bytes);

// It is like Memory, and is meant for small arrays.
template <class T>
class AlignedArray {
 public:
  explicit AlignedArray(int64_t count = 0) : memory_(allocate_small(count * int64_t{sizeof(T)})) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  SmallMemory memory_;
};

// A thread can hold one block of each use at a time.
enum class Use : uint8_t { kShared, kHalo, kSums, kPanels, kUnfolded, kCount };

void* borrow_scratch(Use use, int64_t bytes);
void return_scratch(Use use);

template <class T>
class Scratch {
 public:
  Scratch(Use use, int64_t count)
      : use_(use), data_(static_cast<T*>(borrow_scratch(use, count * int64_t{sizeof(T)}))) {}
  ~Scratch() { return_scratch(use_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* data() const { return data_; }

 private:
  Use use_;
  T* data_;
};

}  // namespace jaxconv::cpu
