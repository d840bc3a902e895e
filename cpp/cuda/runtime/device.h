#pragma once

#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

// Throws std::runtime_error if there is no such card, or if the build has no code for it.
Device device_at(int ordinal);

// XLA makes the stream's device current before it calls a handler.
Device current_device();

}  // namespace jaxconv::cuda
