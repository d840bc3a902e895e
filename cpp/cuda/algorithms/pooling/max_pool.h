// Max pooling's gradient, as the dgrad of a depthwise layer whose filter picks one tap per window.
// A first kernel notes each window's winner in a byte, and a second gathers dy and runs the tail.
#pragma once

#include "cuda/algorithms/algorithms.h"

namespace jaxconv::cuda {

inline constexpr int kPoolRows = 8;  // positions per thread

// The problem is that dgrad, with a tail. A refusal has no plan, and a plan has no cost.
Candidate<Plan> plan_max_pool_gradient(const Problem& problem);

// The call's operands are dy and x.
void max_pool_gradient(const Job& job);

}  // namespace jaxconv::cuda
