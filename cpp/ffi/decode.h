// Decodes the custom call of a pass, in any of its versions. See table.h.
#pragma once

#include "core/fused_call.h"
#include "core/names.h"
#include "core/selection.h"
#include "ffi/frame.h"

namespace jaxconv {

struct DecodedCall {
  FusedCall call;
  Selection selection;
};

DecodedCall decode(Pass pass, int version, const Frame& frame, Names activations);

// The second result that fprop may have on the CPU.
float* decode_result_moments(const FusedCall& call, ffi::AnyBuffer moments);

}  // namespace jaxconv
