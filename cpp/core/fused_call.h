#pragma once

#include "core/problem.h"

namespace jaxconv {

// With the parts of an epilogue that only the CPU has. Both serve normalisation.
struct FusedCall : Call {
  const void* scale = nullptr;  // a factor on the sums, laid out like the bias
  float* moments = nullptr;     // of each sample and channel of the result, as in Moments
};

}  // namespace jaxconv
