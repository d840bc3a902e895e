#pragma once

#include "core/chain.h"
#include "ffi/frame.h"

namespace jaxconv {

// The first operand is x, and those of each stage follow. The results are the last stage's.
Chain decode_chain(const Frame& frame);

}  // namespace jaxconv
