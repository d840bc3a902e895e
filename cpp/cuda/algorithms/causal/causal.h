#pragma once

#include "core/causal.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {

void causal(const Causal& job, Stream stream);  // or its gradient, if it has dy

}  // namespace jaxconv::cuda
