#pragma once

#include "core/causal.h"
#include "ffi/frame.h"

namespace jaxconv {

// x, weights, state, [ids] -> y. For the gradient, dy follows -> dx, partials, dstate.
// Attributes: dilation, channels_first, activation, has_ids. Any leading axes count as samples.
Causal decode_causal(const Frame& frame, bool is_gradient);

}  // namespace jaxconv
