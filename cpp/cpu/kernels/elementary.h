// Elementary functions of float32 vectors, to a few ulps over the whole range. NaN stays.
#pragma once

#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLn2High = 0x1.62e4p-1F;  // short, so that its multiples are exact
inline constexpr float kLn2Low = 0x1.7f7d1cp-20F;

JAXCONV_INLINE Floats with_sign_of(Floats sign, Floats positive) {
  return reinterpret<Floats>(reinterpret<Words>(positive) | (reinterpret<Words>(sign) & 1U << 31U));
}

JAXCONV_INLINE Floats nearest_integer(Floats z) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  return _mm512_maskz_roundscale_ps(0xffff, z, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  return _mm256_round_ps(z, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(JAXCONV_NEON)
  return vrndnq_f32(z);
#else
  const Floats size = magnitude(z);
  return size < 0x1p23F ? with_sign_of(z, size + 0x1p23F - 0x1p23F) : z;
#endif
}

JAXCONV_INLINE Floats square_root(Floats z) {
#if defined(__AVX512F__) && JAXCONV_VECTOR_BYTES == 64
  return _mm512_maskz_sqrt_ps(0xffff, z);
#elif defined(__AVX2__) && JAXCONV_VECTOR_BYTES == 32
  return _mm256_sqrt_ps(z);
#else
  for (int i = 0; i < kLanes<float>; ++i) z[i] = __builtin_sqrtf(z[i]);
  return z;
#endif
}

// z = n ln(2) + r, where |r| <= ln(2) / 2.
struct Reduced {
  Words biased_n;  // as a float's exponent is, in the low bits
  Floats r;

  JAXCONV_INLINE explicit Reduced(Floats z) {
    constexpr float kRounder = 0x1.8p23F + 127;  // adding it leaves the nearest integer there
    const Floats shifted = z * 1.44269504F + kRounder;
    const Floats n = shifted - kRounder;
    biased_n = reinterpret<Words>(shifted);
    r = z - n * kLn2High - n * kLn2Low;
  }
};

JAXCONV_INLINE Floats power_of_two(Words biased) { return reinterpret<Floats>(biased << 23U); }

// e^z = 2 * half_power * (1 + excess). A whole power would overflow before e^z does.
struct Exponential {
  Floats half_power;
  Floats excess;

  // This fit of e^r - 1 is good to 2e-8.
  JAXCONV_INLINE explicit Exponential(Floats z) {
    const auto [n, r] =
        Reduced(at_most(88.8F, at_least(-87.4F, z)));  // e^z is subnormal at the least
    // Pairs of terms do not wait for each other.
    const Floats square = r * r;
    const Floats high = 0.0416672F + r * 0.0083665205F + square * 0.0013882521F;
    excess = r + square * (0.49999997F + r * 0.16666543F + square * high);
    half_power = power_of_two(n - 1U);
  }
};

JAXCONV_INLINE Floats exponential(Floats z) {
  const auto [half_power, excess] = Exponential(z);
  // Half of the least normal power has the bits of zero, so the last octave takes the whole power.
  const Floats growth = 1.0F + excess;
  return half_power == 0 ? 0x1p-126F * growth : half_power * (growth + growth);
}

JAXCONV_INLINE Vector<double> exponential(Vector<double> z) {
  for (int i = 0; i < kLanes<double>; ++i) z[i] = __builtin_exp(z[i]);
  return z;
}

// This is for the sigmoid, which needs no subnormal result and may overflow half an octave early.
// Its fit of e^r is good to 1e-7.
JAXCONV_INLINE Floats one_plus_exponential(Floats z) {
  const auto [n, r] = Reduced(at_most(88.8F, at_least(-87.0F, z)));
  const Floats high = 0.16667637F + r * (0.041897975F + r * 0.008290307F);
  return 1.0F + power_of_two(n) * (1.0F + r * (0.9999997F + r * (0.4999915F + r * high)));
}

JAXCONV_INLINE Vector<double> one_plus_exponential(Vector<double> z) { return 1 + exponential(z); }

JAXCONV_INLINE Floats exponential_minus_one(Floats z) {
  const auto [half_power, excess] = Exponential(z);
  // Half of a tiny z would be flushed to zero, and a zero would lose its sign.
  return magnitude(z) < 0x1p-100F ? z : 2.0F * (half_power * excess + (half_power - 0.5F));
}

// A rational fit of tanh(z) / z in z^2, which is good to 3e-8. It reaches 1 only where tanh does.
JAXCONV_INLINE Floats hyperbolic_tangent(Floats z) {
  const Floats size = magnitude(z);
  const Floats t = z * z;
  const Floats upper = 0.133826867F + t * (0.0034974576F + t * (2.063582e-5F + t * 1.33842875e-8F));
  const Floats lower =
      0.467160076F + t * (0.0258843601F + t * (0.000328851718F + t * 7.79024788e-7F));
  const Floats fit = size * (1.0F + t * upper) / (1.0F + t * lower);
  return with_sign_of(z, size >= 9.02F ? broadcast(1.0F) : at_most(0x1.fffffep-1F, fit));
}

// z = 2^n * m with m within a factor of sqrt(2) of 1, and ln(m) = 2 artanh((m - 1) / (m + 1)).
JAXCONV_INLINE Floats logarithm(Floats z) {
  constexpr uint32_t kHalfRoot = 0x3f3504f3;
  const Words shifted = reinterpret<Words>(z) - kHalfRoot;
  const auto n = __builtin_convertvector(reinterpret<Indices<float>>(shifted) >> 23, Floats);
  const auto m = reinterpret<Floats>((shifted & 0x7fffffU) + kHalfRoot);
  const Floats s = (m - 1.0F) / (m + 1.0F);
  const Floats t = s * s;
  const Floats series =
      s * (2.0F + t * (2.0F / 3 + t * (2.0F / 5 + t * (2.0F / 7 + t * (2.0F / 9)))));
  const Floats finite = n * kLn2High + (n * kLn2Low + series);
  const Floats otherwise = z == 0 ? broadcast(-kInfinity) : broadcast(__builtin_nanf(""));
  return z > 0 ? (z == kInfinity ? z : finite) : otherwise;
}

// The quotient undoes the rounding of the sum.
JAXCONV_INLINE Floats logarithm_of_one_plus(Floats z) {
  const Floats sum = 1.0F + z;
  return ((sum == 1.0F) | (z == kInfinity)) ? z : logarithm(sum) * (z / (sum - 1.0F));
}

// With z = n pi + r, or pi / 2 less for the cosine, it is sin(r) with the sign of (-1)^n. Doubles
// keep r accurate near a root, up to a size beyond which the C library takes over.
template <bool kIsCosine>
JAXCONV_INLINE Floats sine(Floats z) {
  using Doubles = Vector<double, kLanes<float>>;
  constexpr double kPiHigh = 0x1.921fb544p1;  // short, so that its multiples are exact
  constexpr double kPiLow = 0x1.0b4611a626331p-33;
  constexpr float kPhase = kIsCosine ? 0.5F : 0;
  constexpr float kRounder = 0x1.8p23F;
  const Floats shifted = (z * 0.318309886F + kPhase) + kRounder;
  const Doubles turns = __builtin_convertvector(shifted - kRounder - kPhase, Doubles);
  const Doubles wide = __builtin_convertvector(z, Doubles) - turns * kPiHigh - turns * kPiLow;
  const auto r = __builtin_convertvector(wide, Floats);
  const Floats t = r * r;
  const Floats high = 1.0F / 362880 + t * (-1.0F / 39916800 + t * (1.0F / 6227020800.0F));
  const Floats series =
      r * (1.0F + t * (-1.0F / 6 + t * (1.0F / 120 + t * (-1.0F / 5040 + t * high))));
  const Words sign = reinterpret<Words>(shifted) << 31U;
  auto result = reinterpret<Floats>(reinterpret<Words>(at_most(1, at_least(-1, series))) ^ sign);

  const Floats is_far = magnitude(z) > 0x1p20F ? broadcast(1.0F) : Floats{};
  if (sum_of_lanes<float>(is_far) == 0) return result;
  for (int i = 0; i < kLanes<float>; ++i) {
    if (is_far[i] != 0) result[i] = kIsCosine ? __builtin_cosf(z[i]) : __builtin_sinf(z[i]);
  }
  return result;
}

// erfc(z) e^(z^2) / t is smooth in t = 1 / (1 + z / 2). This fit of it is good to 5e-8 up to z
// = 10.
JAXCONV_INLINE Floats complementary_error(Floats z) {
  const Floats t = 2.0F / (2.0F + magnitude(z));
  const Floats u = t - 0.5F;
  const Floats high =
      -0.171870543F +
      u * (-0.103153811F + u * (0.0954771584F + u * (0.0490727319F - u * 0.060190059F)));
  const Floats fit =
      0.510791372F + u * (0.687160835F + u * (0.558939112F + u * (0.145750024F + u * high)));
  const Floats tail = t * fit * exponential(-z * z);
  return z < 0 ? 2.0F - tail : tail;
}

// A rational fit of erf(z) / z in z^2, which is good to 3e-8. It reaches 1 only where erf does.
JAXCONV_INLINE Floats error_function(Floats z) {
  const Floats size = magnitude(z);
  const Floats t = z * z;
  const Floats upper = 0.00378384511F + t * (0.000284072303F + t * 2.02946376e-6F);
  const Floats lower = 0.0150068644F + t * (0.00116467744F + t * 3.78360928e-5F);
  const Floats fit = (1.12837923F + t * (0.19099243F + t * (0.0528012514F + t * upper))) /
                     (1.0F + t * (0.502595544F + t * (0.114328459F + t * lower)));
  return with_sign_of(z, size >= 3.92F ? broadcast(1.0F) : at_most(0x1.fffffep-1F, size * fit));
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
