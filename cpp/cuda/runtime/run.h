// Plans a call for the current device, and enqueues its kernels.
#pragma once

#include <span>
#include <string_view>

#include "core/tail.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {

// The tail counts only if the problem has one.
void run(const Call& call, const Tail& tail, std::string_view algorithm,
         std::span<uint8_t> workspace, Stream stream);
void run_max_pool_gradient(const Call& call, const Tail& tail, std::span<uint8_t> workspace,
                           Stream stream);

}  // namespace jaxconv::cuda
