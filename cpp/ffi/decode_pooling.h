// Decodes the custom calls of pooling. Any leading axes count as samples.
#pragma once

#include "core/pooling.h"
#include "ffi/frame.h"

namespace jaxconv {

// x -> y, or x, dy -> dx. Attributes: window, stride, dilation, pad.
MaxPool decode_max_pool(const Frame& frame, bool is_gradient);

// The depthwise fprop, or dgrad, that has its geometry. More operands and results may follow.
Problem decode_windows(const Frame& frame, bool is_gradient);
MaxPool max_pool_of(const Frame& frame, const Problem& windows);

}  // namespace jaxconv
