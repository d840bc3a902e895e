// The activations and their derivatives, with the values that jax.nn gives at the kinks.
#pragma once

#include "core/affine.h"
#include "cpu/kernels/exponential.h"

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr float kLeak = 0.01F;

JAXCONV_INLINE Floats sigmoid(Floats z) { return 1.0F / (1.0F + exponential(-z)); }
JAXCONV_INLINE Floats relu6(Floats z) { return z > 6 ? broadcast(6.0F) : relu(z); }

JAXCONV_INLINE Floats gelu_gate(Floats z) {
  return sigmoid(z * (static_cast<float>(kGeluLinear) + static_cast<float>(kGeluCubic) * z * z));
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

JAXCONV_INLINE Floats apply(Nonlinearity activation, Floats z) {
  switch (activation) {
    case Nonlinearity::kNone: return z;
    case Nonlinearity::kRelu: return relu(z);
    case Nonlinearity::kSilu: return z * sigmoid(z);
    case Nonlinearity::kGelu: return z * gelu_gate(z);
    case Nonlinearity::kRelu6: return relu6(z);
    case Nonlinearity::kLeakyRelu: return z >= 0 ? z : kLeak * z;
    case Nonlinearity::kHardSwish: return z * (relu6(z + 3.0F) / 6.0F);
    case Nonlinearity::kGeluExact: return z * standard_normal(z).distribution;
  }
  __builtin_unreachable();
}

// dy times the derivative at z. Where that is zero, so is the result, whatever dy holds.
JAXCONV_INLINE Floats pull_back(Nonlinearity activation, Floats z, Floats dy) {
  const auto on_ramp = [](Floats at, Floats value) {
    return ((at > 0) & (at < 6)) ? value : Floats{};
  };
  const auto gated = [&](Floats gate, Floats slope) {
    return dy * (gate + z * (gate * (1.0F - gate)) * slope);
  };
  switch (activation) {
    case Nonlinearity::kNone: return dy;
    case Nonlinearity::kRelu: return z > 0 ? dy : Floats{};
    case Nonlinearity::kSilu: return gated(sigmoid(z), broadcast(1.0F));
    case Nonlinearity::kGelu:
      return gated(gelu_gate(z),
                   static_cast<float>(kGeluLinear) + static_cast<float>(3 * kGeluCubic) * z * z);
    case Nonlinearity::kRelu6: return on_ramp(z, dy);
    case Nonlinearity::kLeakyRelu: return z >= 0 ? dy : kLeak * dy;
    case Nonlinearity::kHardSwish: return dy * ((relu6(z + 3.0F) + on_ramp(z + 3.0F, z)) / 6.0F);
    case Nonlinearity::kGeluExact: {
      const Normal normal = standard_normal(z);
      return dy * (normal.distribution + z * normal.density);
    }
  }
  __builtin_unreachable();
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
