// Moves elements between planes, and pixels that hold one element of each plane.
#pragma once

#include <cstdint>
#include <type_traits>

namespace jaxconv::cpu {

inline constexpr int64_t kMaxShuffledPlanes = 4;

// The compiler vectorises the loops below only if it knows the number of planes.
template <int64_t kMost = kMaxShuffledPlanes, class Body>
void with_constant(int64_t count, const Body& body) {
  if constexpr (kMost == 1) {
    body(count);
  } else if (count == kMost) {
    body(std::integral_constant<int64_t, kMost>{});
  } else {
    with_constant<kMost - 1>(count, body);
  }
}

// Each of the `count` planes has `size` elements, and they are `pitch` apart.
template <class Acc>
void interleave(const Acc* planes, int64_t count, int64_t size, int64_t pitch, Acc* pixels) {
  with_constant(count, [=](auto known) {
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t n = 0; n < known; ++n) pixels[i * known + n] = planes[n * pitch + i];
    }
  });
}

template <class Acc>
void deinterleave(const Acc* pixels, int64_t count, int64_t size, int64_t pitch, Acc* planes) {
  with_constant(count, [=](auto known) {
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t n = 0; n < known; ++n) planes[n * pitch + i] = pixels[i * known + n];
    }
  });
}

}  // namespace jaxconv::cpu
