// Scratch memory that each thread keeps between calls, so that a call takes no page faults.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

#include "cpu/kernels/kernels.h"
#include "cpu/support/recycling.h"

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

// It is like Memory, and is meant for small arrays.
template <class T>
class AlignedArray {
 public:
  AlignedArray() = default;
  explicit AlignedArray(int64_t count)
      : AlignedArray(
            GiveBack{round_up(count * int64_t{sizeof(T)}, kMaxVectorBytes) + kMaxVectorBytes}) {}

  T* data() const { return memory_.get(); }

 private:
  struct GiveBack {
    int64_t bytes;
    void operator()(T* block) const { give_back_block(block, bytes); }
  };

  explicit AlignedArray(GiveBack size) : memory_(static_cast<T*>(take_block(size.bytes)), size) {}

  std::unique_ptr<T, GiveBack> memory_{nullptr, GiveBack{0}};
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
