// Plans a call for the current device, and enqueues its kernels.
#pragma once

#include <cuda_runtime.h>

#include <span>
#include <string_view>

#include "problem.h"

namespace jaxconv::cuda {

void run(const Call& call, std::string_view algorithm, std::span<uint8_t> workspace,
         cudaStream_t stream);

}  // namespace jaxconv::cuda
