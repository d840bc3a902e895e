#pragma once

#include "core/padding.h"
#include "ffi/frame.h"

namespace jaxconv {

// Takes the array and the value. The attribute `low` has the padding in front of each axis.
Padding decode_padding(const Frame& frame);

}  // namespace jaxconv
