// The CUDA algorithms. They only enqueue work: no allocation and no synchronisation.
#pragma once

#include <cuda_runtime.h>

#include "cuda/plan.h"
#include "problem.h"

namespace jaxconv::cuda {

// Any pass, rank and type, with all replicas in one launch. The result must not be empty.
void direct(const Call& call, const Plan& plan, void* workspace, cudaStream_t stream);

}  // namespace jaxconv::cuda
