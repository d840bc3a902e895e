// Decodes the custom call of the boolean kernels.
//
// Its operands are one mask if `function` is "not" and two otherwise, each of the result's rank.
#pragma once

#include "core/logical.h"
#include "ffi/frame.h"

namespace jaxconv {

Logical decode_logical(const Frame& frame);

}  // namespace jaxconv
