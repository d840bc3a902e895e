// Plans a call for the current device, and enqueues its kernels.
#pragma once

#include <span>
#include <string_view>

#include "core/problem.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {

void run(const Call& call, std::string_view algorithm, std::span<uint8_t> workspace, Stream stream);

}  // namespace jaxconv::cuda
