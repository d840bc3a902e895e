// What takes the int32 sums of a quantised layer to real values, and perhaps on to bytes:
//
//   real = activation(sum * scale + shift)
//   byte = clamp(round(real / step) + zero, least, most), or 0 where that is NaN
//
// All of it is in float32, and gives the bits of the program that it stands for.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "core/problem.h"

namespace jaxconv {

// A number for each channel. It is left out if it has neither values nor a constant.
struct Factor {
  const void* values = nullptr;
  int64_t pitch = 0;  // 0 or 1
  std::optional<float> constant = {};

  explicit operator bool() const { return values || constant; }
};

// As it stands here, it only converts.
struct Rescaling {
  Factor scale;
  Factor shift;
  Activation activation = Activation::kNone;  // one that `fits_a_tile`
  float leak = 0;

  bool gives_bytes = false;
  Factor step;
  Factor zero;
  float least = -HUGE_VALF;
  float most = HUGE_VALF;
  // If set, all channels have one step, and the limits are those of the real value.
  float inverse_step = 0;

  void for_each_address(const auto& visit) {
    for (Factor* each : {&scale, &shift, &step, &zero}) visit(each->values);
  }
};

}  // namespace jaxconv
