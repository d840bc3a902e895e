// Plans a call for the current device, and enqueues its kernels.
#pragma once

#include <span>
#include <string_view>

#include "cuda/algorithms/algorithms.h"

namespace jaxconv::cuda {

// The tail is null unless the problem has one.
void run(const Call& call, const Tail* tail, std::string_view algorithm,
         std::span<uint8_t> workspace, Stream stream);

}  // namespace jaxconv::cuda
