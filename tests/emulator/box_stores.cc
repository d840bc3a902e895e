#include "box_stores.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace jaxconv::emulator {

const char* BoxStores::start(int thread, const TensorMap& map, const void* from, Coordinates at) {
  if (map.has_windows || map.element_bytes != 2) return "only boxes of 16-bit values are stored";
  if (!shared_.holds(from, size_t{1} * map.rows * kRowBytes) ||
      shared_.address_of(from) % 1024 != 0)
    return "a stored box must start on a whole swizzle, in shared memory";
  const auto warp = std::span(threads_).subspan(thread - thread % kWarpSize, kWarpSize);
  if (std::ranges::any_of(warp, &Thread::has_unpublished))
    return "a box is stored before its writes are published";
  threads_[thread].stores.push_back({map, static_cast<const uint8_t*>(from), at});
  return nullptr;
}

void BoxStores::wait(int thread, size_t pending) {
  constexpr int64_t kChunk = 8;  // elements that the swizzle moves together
  for (auto& stores = threads_[thread].stores; stores.size() > pending;
       stores.erase(stores.begin())) {
    const auto& [map, from, at] = stores.front();
    for (int64_t row = 0; row < map.rows && at[1] + row < map.extents[1]; ++row) {
      auto* const line =
          const_cast<uint8_t*>(map.data) + at[2] * map.pitches[2] + (at[1] + row) * map.pitches[1];
      for (int64_t n = 0; n < kRowBytes / 2 && at[0] + n < map.extents[0]; ++n)
        std::memcpy(line + 2 * (at[0] + n), from + row * kRowBytes + 2 * (n ^ row % 8 * kChunk), 2);
    }
  }
}

bool BoxStores::has_pending() const {
  return std::ranges::any_of(threads_, [](const Thread& each) { return !each.stores.empty(); });
}

}  // namespace jaxconv::emulator
