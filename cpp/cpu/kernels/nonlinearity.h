// The activations and their derivatives, with the values that jax.nn gives at the kinks.
#pragma once

#include <numbers>

#include "core/problem.h"
#include "cpu/kernels/elementary.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;

template <class V>
JAXCONV_INLINE V sigmoid(V z) {
  return 1 / one_plus_exponential(-z);
}

template <class V>
JAXCONV_INLINE V relu6(V z) {
  return capped(relu(z));
}

template <class V>
JAXCONV_INLINE V gelu_gate(V z) {
  return sigmoid(z * (Lane<V>(kGeluLinear) + Lane<V>(kGeluCubic) * z * z));
}

struct Normal {
  Floats density;
  Floats distribution;
};

// Abramowitz and Stegun's formula 26.2.17, which is good to 7.5e-8.
JAXCONV_INLINE Normal standard_normal(Floats z) {
  const Floats density = 0.39894228F * exponential(-0.5F * z * z);
  const Floats t = 1.0F / (1.0F + 0.2316419F * (z < 0 ? -z : z));
  const Floats tail =
      density * t *
      (0.31938153F + t * (-0.35656378F + t * (1.7814779F + t * (-1.821256F + t * 1.3302744F))));
  return {density, z < 0 ? tail : 1.0F - tail};
}

JAXCONV_INLINE Floats normal_distribution(Floats z) { return standard_normal(z).distribution; }

JAXCONV_INLINE Vector<double> normal_distribution(Vector<double> z) {
  for (int i = 0; i < kLanes<double>; ++i) z[i] = __builtin_erfc(-z[i] / std::numbers::sqrt2) / 2;
  return z;
}

JAXCONV_INLINE Vector<int32_t> apply(Activation activation, Vector<int32_t> z, double /*leak*/) {
  return activation == Activation::kRelu ? relu(z) : z;
}

template <class V>
JAXCONV_INLINE V apply(Activation activation, V z, double leak = kUsualLeak) {
  switch (activation) {
    case Activation::kNone: return z;
    case Activation::kRelu: return relu(z);
    case Activation::kSilu: return z * sigmoid(z);
    case Activation::kGelu: return z * gelu_gate(z);
    case Activation::kRelu6: return relu6(z);
    case Activation::kLeakyRelu: return leaky_relu(z, Lane<V>(leak));
    case Activation::kHardSwish: return z * (relu6(z + 3) / 6);
    case Activation::kGeluExact: return z * normal_distribution(z);
  }
  __builtin_unreachable();
}

// dy times the derivative at z. Where that is zero, so is the result, whatever dy holds.
JAXCONV_INLINE Floats pull_back(Activation activation, Floats z, Floats dy) {
  const auto on_ramp = [](Floats at, Floats value) {
    return ((at > 0) & (at < 6)) ? value : Floats{};
  };
  const auto gated = [&](Floats gate, Floats slope) {
    return dy * (gate + z * (gate * (1.0F - gate)) * slope);
  };
  switch (activation) {
    case Activation::kNone: return dy;
    case Activation::kRelu: return z > 0 ? dy : Floats{};
    case Activation::kSilu: return gated(sigmoid(z), broadcast(1.0F));
    case Activation::kGelu:
      return gated(gelu_gate(z),
                   static_cast<float>(kGeluLinear) + static_cast<float>(3 * kGeluCubic) * z * z);
    case Activation::kRelu6: return on_ramp(z, dy);
    case Activation::kLeakyRelu: return z >= 0 ? dy : static_cast<float>(kUsualLeak) * dy;
    case Activation::kHardSwish: return dy * ((relu6(z + 3.0F) + on_ramp(z + 3.0F, z)) / 6.0F);
    case Activation::kGeluExact: {
      const Normal normal = standard_normal(z);
      return dy * (normal.distribution + z * normal.density);
    }
  }
  __builtin_unreachable();
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
