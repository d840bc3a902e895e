#pragma once

#include "core/problem.h"

namespace jaxconv {

// With the one part of an epilogue that only the CPU has: a factor on the sums, laid out like the
// bias. It is what normalisation by running statistics comes to.
struct ScaledCall : Call {
  const void* scale = nullptr;
};

}  // namespace jaxconv
