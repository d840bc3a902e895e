// The activations and their slopes, with the values that jax.nn gives at the kinks.
#pragma once

#include <cmath>
#include <ptx.cuh>

#include "core/problem.h"

namespace jaxconv::cuda {

struct Activated {
  float value;
  float slope;
};

JAXCONV_DEVICE Activated ramp(float z, float top) {
  return {z < 0 ? 0 : z > top ? top : z, z > 0 && z < top ? 1.0F : 0.0F};  // NaN stays
}

// z * sigmoid(gate)
JAXCONV_DEVICE Activated self_gated(float z, float gate, float gate_slope) {
  const float open = gated(1.0F, gate);
  return {z * open, open + z * (open * (1 - open)) * gate_slope};
}

JAXCONV_DEVICE Activated activated(Activation activation, float z) {
  constexpr auto kLinear = static_cast<float>(kGeluLinear);
  constexpr auto kCubic = static_cast<float>(kGeluCubic);
  switch (activation) {
    case Activation::kRelu: return {z < 0 ? 0 : z, z > 0 ? 1.0F : 0.0F};
    case Activation::kSilu: return self_gated(z, z, 1);
    case Activation::kGelu:
      return self_gated(z, z * (kLinear + kCubic * z * z), kLinear + 3 * kCubic * z * z);
    case Activation::kRelu6: return ramp(z, 6);
    case Activation::kLeakyRelu: return z >= 0 ? Activated{z, 1} : Activated{0.01F * z, 0.01F};
    case Activation::kHardSwish: {
      const Activated gate = ramp(z + 3, 6);
      return {z * (gate.value / 6), (gate.value + z * gate.slope) / 6};
    }
    case Activation::kGeluExact: {
      const float distribution = 0.5F * erfcf(-0.70710678F * z);
      return {z * distribution, distribution + z * 0.39894228F * expf(-0.5F * z * z)};
    }
    default: return {z, 1};
  }
}

}  // namespace jaxconv::cuda
