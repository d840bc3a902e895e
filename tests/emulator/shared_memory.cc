#include "shared_memory.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <set>

namespace jaxconv::emulator {
namespace {

constexpr std::align_val_t kAlignment{128};
constexpr int kNan = 0xff;
constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

}  // namespace

void SharedMemory::Free::operator()(void* memory) const { operator delete(memory, kAlignment); }

SharedMemory::SharedMemory(size_t bytes, int threads, bool counts_banks)
    : data_(operator new(bytes, kAlignment)),
      bytes_(bytes),
      counts_banks_(counts_banks),
      threads_(threads),
      chunks_(bytes / kChunkBytes + 1) {
  std::memset(data(), kNan, bytes);
}

const void* SharedMemory::pointer_to(uint32_t address) const {
  const bool inside = address >= kFirstAddress && address - kFirstAddress < bytes_;
  return inside ? static_cast<const char*>(data()) + (address - kFirstAddress) : nullptr;
}

void SharedMemory::note_write(const void* to, size_t bytes, bool has_landed) {
  const size_t first = offset_of(to);
  for (size_t chunk = first / kChunkBytes; chunk * kChunkBytes < first + bytes; ++chunk)
    chunks_[chunk] = {chunks_[chunk].writes + 1, has_landed};
}

void SharedMemory::start_copy(int thread, void* to, const void* from, int bytes) {
  note_write(to, bytes, false);
  if (from) copied_bytes_ += bytes;
  std::memset(to, kNan, bytes);
  threads_[thread].copies.push_back({to, from, bytes});
  ++threads_[thread].uncommitted;
}

void SharedMemory::commit(int thread) {
  Thread& own = threads_[thread];
  own.group_sizes.push_back(own.uncommitted);
  own.uncommitted = 0;
}

void SharedMemory::wait(int thread, size_t pending_groups) {
  Thread& own = threads_[thread];
  while (own.group_sizes.size() > pending_groups) {
    const std::span group(own.copies.data(), own.group_sizes.front());
    for (const Copy& copy : group) {
      if (copy.from) {
        std::memcpy(copy.to, copy.from, copy.bytes);
      } else {
        std::memset(copy.to, 0, copy.bytes);
      }
    }
    own.copies.erase(own.copies.begin(), own.copies.begin() + std::ssize(group));
    own.group_sizes.erase(own.group_sizes.begin());
  }
}

void SharedMemory::note_access(int thread, const void* address, int bytes) {
  if (!counts_banks_) return;
  threads_[thread].accesses.push_back({offset_of(address), bytes});
}

void SharedMemory::count_noted_accesses() {
  if (!counts_banks_) return;
  for (size_t first = 0; first < threads_.size(); first += kWarpSize) {
    const std::span<const Thread> warp(&threads_[first], kWarpSize);
    for (size_t index = 0; index < warp[0].accesses.size(); ++index) count_instruction(warp, index);
  }
  for (Thread& thread : threads_) thread.accesses.clear();
}

// Wide accesses go a half or a quarter of a warp at a time. Lanes that read one word share it.
void SharedMemory::count_instruction(std::span<const Thread> warp, size_t index) {
  const size_t lanes = kBanks * kBankBytes / std::max(warp[0].accesses[index].bytes, kBankBytes);
  for (size_t first = 0; first < kWarpSize; first += lanes) {
    std::set<int> words;
    for (const Thread& lane : warp.subspan(first, lanes)) {
      if (index >= lane.accesses.size()) continue;  // it has left a loop
      const auto [offset, bytes] = lane.accesses[index];
      for (int byte = 0; byte < bytes; byte += kBankBytes)
        words.insert((offset + byte) / kBankBytes);
    }
    std::array<int, kBanks> depth{};
    for (const int word : words) ++depth[word % kBanks];
    counts_.wavefronts += std::ranges::max(depth);
    counts_.conflicts += std::max(std::ranges::max(depth) - 1, 0);
  }
}

}  // namespace jaxconv::emulator
