#pragma once

#include "core/causal.h"
#include "cuda/planning/instance.h"
#include "cuda/runtime/generated.h"

namespace jaxconv::cuda {

void causal(const Causal& job, Stream stream);  // or its gradient, if it has dy

// The kernel that can be generated for it, whose name is empty if there is none. It reads no array.
Instance instance_of(const Causal& job, bool has_ids, bool is_gradient);
void causal(const Causal& job, const Generated& code, Stream stream);

}  // namespace jaxconv::cuda
