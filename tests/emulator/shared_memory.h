// A block's shared memory, with its asynchronous copies and its bank conflicts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace jaxconv::emulator {

inline constexpr int kWarpSize = 32;

// A wavefront is one cycle of the banks. A conflict is one more than the access's size needs.
struct BankCounts {
  int64_t wavefronts = 0;
  int64_t conflicts = 0;
};

class SharedMemory {
 public:
  // It has its exact size, for AddressSanitizer, and starts as NaN in every float type.
  SharedMemory(size_t bytes, int threads, bool counts_banks);

  void* data() const { return data_.get(); }
  bool holds(const void* address, size_t bytes) const {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data());
    return offset <= bytes_ && bytes <= bytes_ - offset;
  }

  // Shared addresses start at 128, which is all the alignment that a kernel is promised.
  uint32_t address_of(const void* pointer) const { return offset_of(pointer) + kFirstAddress; }
  const void* pointer_to(uint32_t address) const;

  // wgmma may read only what the copy engine wrote. That is tracked by chunks.
  static constexpr uint32_t kChunkBytes = 16;
  void note_write(const void* to, size_t bytes, bool has_landed);
  bool has_landed(uint32_t chunk) const { return chunk_at(chunk).has_landed; }
  uint32_t writes_to(uint32_t chunk) const { return chunk_at(chunk).writes; }

  // The destination is NaN until its group has been waited for. A null source stands for zeros.
  void start_copy(int thread, void* to, const void* from, int bytes);
  void commit(int thread);
  void wait(int thread, size_t pending_groups);

  // The nth access that each lane of a warp notes between barriers is taken for one instruction.
  void note_access(int thread, const void* address, int bytes);
  void count_noted_accesses();
  const BankCounts& bank_counts() const { return counts_; }
  int64_t copied_bytes() const { return copied_bytes_; }

 private:
  struct Free {
    void operator()(void* memory) const;
  };
  struct Copy {
    void* to;
    const void* from;
    int bytes;
  };
  struct Access {
    int offset;
    int bytes;
  };
  struct Thread {
    std::vector<Copy> copies;
    std::vector<size_t> group_sizes;
    size_t uncommitted = 0;
    std::vector<Access> accesses;
  };
  struct Chunk {
    uint32_t writes = 0;
    bool has_landed = false;
  };

  static constexpr uint32_t kFirstAddress = 128;

  int offset_of(const void* pointer) const {
    return static_cast<int>(static_cast<const char*>(pointer) - static_cast<const char*>(data()));
  }
  const Chunk& chunk_at(uint32_t address) const {
    return chunks_[(address - kFirstAddress) / kChunkBytes];
  }

  void count_instruction(std::span<const Thread> warp, size_t index);

  std::unique_ptr<void, Free> data_;
  size_t bytes_;
  bool counts_banks_;
  std::vector<Thread> threads_;
  std::vector<Chunk> chunks_;
  BankCounts counts_;
  int64_t copied_bytes_ = 0;
};

}  // namespace jaxconv::emulator
