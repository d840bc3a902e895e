// A boolean function of two masks that broadcast against each other, on the host or the device.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace jaxconv {

// result = (a & b & both) ^ (a & first) ^ (b & second) ^ constant, which covers every function.
struct BooleanFunction {
  uint8_t both;
  uint8_t first;
  uint8_t second;
  uint8_t constant;

  JAXCONV_SHARED uint8_t operator()(uint8_t a, uint8_t b) const {
    return (a & b & both) ^ (a & first) ^ (b & second) ^ constant;
  }
};

struct Logical {
  // Axes that broadcast alike are merged, and those of extent 1 dropped. More would take 2^33
  // bytes.
  static constexpr int kMaxAxes = 32;

  // A stride is zero where its operand is broadcast.
  struct Axis {
    int64_t extent = 1;
    int64_t a_stride = 0;
    int64_t b_stride = 0;
  };

  struct Sources {
    const uint8_t* a;
    const uint8_t* b;
  };

  // Of the result's element `index`.
  JAXCONV_SHARED Sources sources(int64_t index) const {
    Sources at{a, b};
    for (int i = 0; i < rank; ++i) {
      at.a += index % axes[i].extent * axes[i].a_stride;
      at.b += index % axes[i].extent * axes[i].b_stride;
      index /= axes[i].extent;
    }
    return at;
  }

  BooleanFunction function;
  const uint8_t* a;
  const uint8_t* b;
  uint8_t* result;
  int64_t size;
  int rank = 0;
  Axis axes[kMaxAxes] = {};  // the fastest-varying first
};

}  // namespace jaxconv
