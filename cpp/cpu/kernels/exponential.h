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
  // Pairs of terms do not wait for each other.
  const Floats square = r * r;
  const Floats high = 1.0F / 24 + r * (1.0F / 120) + square * (1.0F / 720 + r * (1.0F / 5040));
  const Floats series = 1.0F + (r + square * (1.0F / 2 + r * (1.0F / 6) + square * high));
  const auto power = reinterpret<Floats>((reinterpret<Words>(shifted) + 127U) << 23U);
  return z > kLimit ? broadcast(__builtin_inff()) : series * power;
}

JAXCONV_INLINE Vector<double> exponential(Vector<double> z) {
  for (int i = 0; i < kLanes<double>; ++i) z[i] = __builtin_exp(z[i]);
  return z;
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
