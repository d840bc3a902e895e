// Conversions between float32 and the 16-bit types, rounding to nearest even.
//
// They are branch-free, so `Bits` and `Float` may be scalars or vectors of 32-bit lanes, and
// static, so that each instruction set keeps its own copy.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace jaxconv {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

template <class To, class From>
static JAXCONV_SHARED To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

template <class Float, class Bits>
static JAXCONV_SHARED Float decode_bfloat16(Bits bits) {
  return reinterpret<Float>(bits << 16U);
}

template <class Bits, class Float>
static JAXCONV_SHARED Bits encode_bfloat16(Float value) {
  const auto bits = reinterpret<Bits>(value);
  const Bits rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  const Bits quiet_nan = (bits >> 16U) | 0x40U;
  return (bits & 0x7fffffffU) > 0x7f800000U ? quiet_nan : rounded;
}

// The exponent biases differ by 112. No float32 subnormal arises, as XLA flushes those to zero.
template <class Float, class Bits>
static JAXCONV_SHARED Float decode_float16(Bits bits) {
  const Bits magnitude = bits & 0x7fffU;
  const Bits normal = (magnitude << 13U) + (112U << 23U);
  const Bits non_finite = normal + (112U << 23U);
  const auto subnormal = reinterpret<Bits>(reinterpret<Float>(normal + (1U << 23U)) - 0x1p-14F);
  const Bits finite = magnitude < 0x0400U ? subnormal : normal;
  return reinterpret<Float>((magnitude >= 0x7c00U ? non_finite : finite) | (bits & 0x8000U) << 16U);
}

template <class Bits, class Float>
static JAXCONV_SHARED Bits encode_float16(Float value) {
  const auto bits = reinterpret<Bits>(value);
  const Bits magnitude = bits & 0x7fffffffU;
  const Bits normal = (magnitude - (112U << 23U) + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
  // Floats near 0.5 are 2^-24 apart, as float16 subnormals are, so this addition does the rounding.
  const Bits subnormal = reinterpret<Bits>(reinterpret<Float>(magnitude) + 0.5F) - 0x3f000000U;
  const Bits finite = magnitude < (113U << 23U) ? subnormal : normal;
  const Bits non_finite = magnitude > 0x7f800000U ? Bits{} + 0x7e00U : Bits{} + 0x7c00U;
  return (magnitude >= (143U << 23U) ? non_finite : finite) | ((bits >> 16U) & 0x8000U);
}

// An operand's value in its accumulator's type.
static JAXCONV_SHARED float widen(BFloat16 x) { return decode_bfloat16<float, uint32_t>(x.bits); }
static JAXCONV_SHARED float widen(Float16 x) { return decode_float16<float, uint32_t>(x.bits); }
static JAXCONV_SHARED float widen(float x) { return x; }
static JAXCONV_SHARED double widen(double x) { return x; }
static JAXCONV_SHARED int32_t widen(int32_t x) { return x; }

}  // namespace jaxconv
