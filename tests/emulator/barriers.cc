#include "barriers.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace jaxconv::emulator {

void Barriers::Barrier::end_phase_if_complete() {
  if (missing_arrivals > 0 || missing_bytes != 0) return;
  missing_arrivals = arrivals;
  parity ^= 1U;
}

const char* Barriers::create(const uint64_t* barrier, int arrivals) {
  if (!shared_.holds(barrier, sizeof *barrier)) return "a barrier is outside shared memory";
  barriers_[barrier] = {.arrivals = arrivals, .missing_arrivals = arrivals};
  return nullptr;
}

void Barriers::publish() {
  for (auto& [address, barrier] : barriers_) barrier.is_published = true;
}

const char* Barriers::arrive(const uint64_t* barrier, int expected_bytes) {
  if (!exists(barrier)) return kMissing;
  Barrier& own = barriers_[barrier];
  if (own.missing_arrivals == 0) return "a barrier has more arrivals than it expects";
  own.missing_bytes += expected_bytes;
  --own.missing_arrivals;
  own.end_phase_if_complete();
  return nullptr;
}

const char* Barriers::start_copy(const uint64_t* barrier, void* to, Rows rows) {
  if (rows.fault) return rows.fault;
  if (!exists(barrier) || !barriers_[barrier].is_published)
    return "no fence has shown a barrier to the copy engine";
  if (!shared_.holds(to, rows.bytes.size())) return "a copy goes outside shared memory";
  if (shared_.address_of(to) % kRowBytes != 0)
    return "a copy's destination is not aligned to 128 bytes";
  std::memset(to, 0xff, rows.bytes.size());
  shared_.note_write(to, rows.bytes.size(), false);
  barriers_[barrier].copies.push_back({static_cast<uint8_t*>(to), std::move(rows.bytes)});
  return nullptr;
}

// The swizzle goes by the bits of the shared address.
void Barriers::land(const Copy& copy) {
  const uint32_t start = shared_.address_of(copy.to);
  for (uint32_t offset = 0; offset < copy.bytes.size(); offset += SharedMemory::kChunkBytes) {
    const uint32_t swizzled = offset ^ ((start + offset) >> 3U & 0x70U);
    std::memcpy(copy.to + swizzled, &copy.bytes[offset], SharedMemory::kChunkBytes);
  }
  shared_.note_write(copy.to, copy.bytes.size(), true);
}

bool Barriers::has_ended(const uint64_t* barrier, unsigned parity) {
  Barrier& own = barriers_[barrier];
  int64_t bytes = 0;
  for (const Copy& copy : own.copies) bytes += std::ssize(copy.bytes);
  if (own.parity == parity && own.missing_arrivals == 0 && bytes == own.missing_bytes) {
    for (const Copy& copy : std::exchange(own.copies, {})) land(copy);
    own.missing_bytes = 0;
    own.end_phase_if_complete();
  }
  return own.parity != parity;
}

bool Barriers::has_copies() const {
  return std::ranges::any_of(barriers_,
                             [](const auto& entry) { return !entry.second.copies.empty(); });
}

}  // namespace jaxconv::emulator
