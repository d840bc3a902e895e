#pragma once

#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// e^z = 2^n * e^r with |r| <= ln(2) / 2, where a Taylor series of degree 7 is good to an ulp.
JAXCONV_INLINE Floats exponential(Floats z) {
  constexpr float kLimit = 87;           // keeps 2^n a normal number
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  constexpr float kLog2e = 1.44269504F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // short, so that n * kLn2High is exact
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  const Floats floored = z < -kLimit ? broadcast(-kLimit) : z;
  const Floats shifted = floored * kLog2e + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = floored - n * kLn2High - n * kLn2Low;
  Floats series = broadcast(1.0F);
  JAXCONV_UNROLL
  for (int degree = 7; degree > 0; --degree) {
    series = series * (r * (1.0F / static_cast<float>(degree))) + 1.0F;
  }
  const auto power = reinterpret<Floats>((reinterpret<Words>(shifted) + 127U) << 23U);
  return z > kLimit ? broadcast(__builtin_inff()) : series * power;
}

JAXCONV_INLINE Vector<double> exponential(Vector<double> z) {
  for (int i = 0; i < kLanes<double>; ++i) z[i] = __builtin_exp(z[i]);
  return z;
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
