#pragma once

#include "core/concatenation.h"
#include "ffi/frame.h"

namespace jaxconv {

// Takes the parts, and has no attributes.
Concatenation decode_concatenation(const Frame& frame);

}  // namespace jaxconv
