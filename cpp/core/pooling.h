// Max pooling, as lax defines it: the padding is minus infinity, and a NaN wins.
//
// The gradient goes to the pixel that a scan of the window in row-major order ends up with, if it
// moves on whenever `held >= next` is false. Without a NaN that is the first of the greatest.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace jaxconv {

// x is [samples, *input, channels], and y is [samples, *output, channels].
struct MaxPool {
  DType type;
  int64_t samples;
  int64_t channels;
  Axis axes[kTunedRank];
  const void* x;
  const void* dy;  // null, unless the result is x's gradient
  void* result;

  template <class Visit>
  void for_each_address(const Visit& visit) {
    visit(x), visit(dy), visit(result);
  }
};

}  // namespace jaxconv
