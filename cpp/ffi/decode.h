// Decodes the custom call of a pass, in any of its versions. See table.h.
#pragma once

#include "core/names.h"
#include "core/scaled_call.h"
#include "core/selection.h"
#include "ffi/frame.h"

namespace jaxconv {

struct DecodedCall {
  ScaledCall call;
  Selection selection;
};

DecodedCall decode(Pass pass, int version, const Frame& frame, Names activations);

}  // namespace jaxconv
