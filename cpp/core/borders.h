// What a kernel finds beyond the ends of an axis.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/problem.h"

namespace jaxconv {

inline constexpr int64_t kZeroPixel = -1;

// The other borders repeat pixels of the image.
inline bool is_uniform(Border border) {
  return border == Border::kZeros || border == Border::kConstant;
}

// The pixel that stands at `at`, which may be any distance outside an axis of `size` pixels.
inline int64_t pixel_at(int64_t at, int64_t size, Border border) {
  if (at >= 0 && at < size) return at;
  if (is_uniform(border)) return kZeroPixel;
  if (border == Border::kReplicate || size == 1) return std::clamp<int64_t>(at, 0, size - 1);
  const auto within = [&](int64_t period) { return (at % period + period) % period; };
  if (border == Border::kCircular) return within(size);
  const int64_t mirror = 2 * size - (border == Border::kReflect ? 2 : 1);
  const int64_t pixel = within(border == Border::kReflect ? mirror : mirror + 1);
  return pixel < size ? pixel : mirror - pixel;
}

}  // namespace jaxconv
