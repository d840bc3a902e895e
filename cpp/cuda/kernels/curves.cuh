// The activations of a tail, and their derivatives. See Curve.
#pragma once

#include <ptx.cuh>

#include "core/tail.h"

namespace jaxconv::cuda {

struct Gate {
  float value;
  float z_slope;  // z times its derivative
};

JAXCONV_DEVICE Gate logistic_gate(float z, float linear, float cubic) {
  const float square = cubic == 0 ? 0 : cubic * z * z;
  const float value = gated(1.0F, z * (linear + square));
  return {value, z * (value * (1 - value) * (linear + 3 * square))};
}

JAXCONV_DEVICE Gate hard_gate(float z) {
  constexpr float kSixth = 1.0F / 6;
  return {clamped(z + 3, 0, 6) * kSixth, z > -3 && z < 3 ? z * kSixth : 0};
}

// Formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8.
JAXCONV_DEVICE Gate normal_gate(float z) {
  const float density = 0.3989422804F * exponential(-0.5F * z * z);
  const float t = reciprocal(1 + 0.2316419F * (z < 0 ? -z : z));
  const float series =
      0.31938153F +
      t * (-0.356563782F + t * (1.781477937F + t * (1.330274429F * t - 1.821255978F)));
  const float beyond = density * t * series;
  return {z < 0 ? beyond : 1 - beyond, z * density};
}

// Calls update(function), which must set each v to function(v, z). Forwards, z is v.
template <class Update>
JAXCONV_DEVICE void apply_curve(const Tail& tail, const Update& update) {
  const float a = tail.a;
  const float b = tail.b;
  const float c = tail.c;
  const bool pulls_back = tail.pulls_back;
  const bool masks = tail.masks;
  const auto gated_by = [&](const auto& gate_at) {
    update([&](float v, float z) {
      const Gate gate = gate_at(z);
      return v * (pulls_back ? gate.value + gate.z_slope : gate.value);
    });
  };
  if (tail.curve == Curve::kRamp && pulls_back) {
    update([&](float v, float z) {
      const float slope = either(z >= b, 0, either(z > 0, 1, either(z == 0, c, a)));
      return either(masks & (slope == 0), 0, slope * v);
    });
  } else if (tail.curve == Curve::kRamp) {
    update([&](float, float z) {
      return either(z <= 0, either(a == 0, 0, a * z), either(z > b, b, z));
    });
  } else if (tail.curve == Curve::kLogisticGate) {
    gated_by([&](float z) { return logistic_gate(z, a, b); });
  } else if (tail.curve == Curve::kHardGate) {
    gated_by([](float z) { return hard_gate(z); });
  } else if (tail.curve == Curve::kNormalGate) {
    gated_by([](float z) { return normal_gate(z); });
  } else {
    update([&](float v, float z) {
      const float exp_z = exponential(z);
      const float series = z * (1 + z * (0.5F + z * (1.0F / 6)));  // where exp(z) - 1 would cancel
      return either(z > 0, v,
                    a * either(pulls_back, v * exp_z, either(z > -0.03F, series, exp_z - 1)));
    });
  }
}

}  // namespace jaxconv::cuda
