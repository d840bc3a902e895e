// The part of the epilogue that a tile applies while its sums are in registers.
//
// Each step goes over the whole tile, so that a tile asks only once whether the step is wanted.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// A sum is a vector or a scalar.
template <class Sum, class Acc>
inline constexpr int kWidthOf = std::is_same_v<Sum, Acc> ? 1 : kLanes<Acc>;

// Calls visit(sum, row, column) for each of them.
template <class Acc, class Sum, int kRows, int kVectors>
JAXCONV_INLINE void for_each_sum(Sum (&sums)[kRows][kVectors], const auto& visit) {
  JAXCONV_UNROLL
  for (int m = 0; m < kRows; ++m) {
    JAXCONV_UNROLL
    for (int n = 0; n < kVectors; ++n) visit(sums[m][n], m, n * kWidthOf<Sum, Acc>);
  }
}

// Adding these changes no bit.
template <class Acc>
struct NoShift {
  Acc values[kMaxVectors * kLanes<Acc>];

  consteval NoShift() {
    for (Acc& each : values) each = static_cast<Acc>(-0.0);
  }
};

template <class Acc>
inline constexpr NoShift<Acc> kNoShift;

// The tile's first column is that `channel`. A scale and a bias are one multiply-add, which gives
// the bits that a program gives.
template <class Acc, class Sum, int kRows, int kVectors>
JAXCONV_INLINE void normalise(Sum (&sums)[kRows][kVectors], const PerChannel<Acc>& per_channel,
                              int64_t channel) {
  if (const Acc* centre = per_channel.centre)
    for_each_sum<Acc>(sums, [&](Sum& sum, int, int n) { sum -= read<Sum>(centre + channel + n); });
  const Acc* const bias = per_channel.bias;
  if (const Acc* scale = per_channel.scale) {
    // With a branch for a scale alone, GCC would take the product out of both and round it.
    const Acc* const shift = opaque(bias ? bias + channel : kNoShift<Acc>.values);
    for_each_sum<Acc>(sums, [&](Sum& sum, int, int n) {
      sum = sum * read<Sum>(scale + channel + n) + read<Sum>(shift + n);
    });
  } else if (bias) {
    for_each_sum<Acc>(sums, [&](Sum& sum, int, int n) { sum += read<Sum>(bias + channel + n); });
  }
}

// For an activation that `fits_a_tile`.
template <class Acc, class Sum, int kRows, int kVectors>
JAXCONV_INLINE void activate(Sum (&sums)[kRows][kVectors], Activation activation, Acc leak) {
  if constexpr (std::is_floating_point_v<Acc>) {
    if (activation == Activation::kLeakyRelu)
      return for_each_sum<Acc>(sums, [&](Sum& sum, int, int) { sum = leaky_relu(sum, leak); });
  }
  if (activation != Activation::kNone)
    for_each_sum<Acc>(sums, [](Sum& sum, int, int) { sum = relu(sum); });
  if (activation == Activation::kRelu6)
    for_each_sum<Acc>(sums, [](Sum& sum, int, int) { sum = capped(sum); });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
