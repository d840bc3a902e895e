// The tensor cores' arithmetic.
#pragma once

#include <cmath>
#include <cstdint>

namespace jaxconv::emulator {

inline constexpr uint32_t kTf32Bits = 0xffffe000U;

// Ties go to even, as on Hopper. Older cards send them away from zero.
inline uint32_t round_to_tf32(uint32_t bits) {
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return (is_nan ? 0x7fffffffU : bits + 0xfffU + (bits >> 13U & 1U)) & kTf32Bits;
}

// An instruction adds its products to a float32 sum all at once, and truncates. So long sums drift
// towards zero.
inline float accumulated(float sum, double products) {
  const double exact = sum + products;
  const auto nearest = static_cast<float>(exact);
  const bool overshoots = std::abs(nearest) > std::abs(exact) && std::isfinite(nearest);
  return overshoots ? std::nextafter(nearest, 0.0F) : nearest;
}

inline double accumulated(double sum, double products) { return sum + products; }

}  // namespace jaxconv::emulator
