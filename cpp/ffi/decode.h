// Decodes the custom call of a pass, in any of its versions. See table.h.
#pragma once

#include "core/names.h"
#include "core/problem.h"
#include "ffi/frame.h"

namespace jaxconv {

struct DecodedCall {
  Call call;
  std::string_view algorithm;
  bool insists;  // the user named it; a measured winner gives way to keep a promise
};

// What only the targets `fused_*` have.
struct Extras {
  size_t operands = 0;  // the last ones, which `decode` leaves alone
  bool taps_last = false;
  bool has_tail = false;  // which may have the sums of int8 in float32, as it would read them
};

DecodedCall decode(Pass pass, int version, const Frame& frame, Names activations,
                   Extras extras = {});

// For the target `prepare`, whose attributes give the pass and the shapes of x and y.
Call decode_preparation(const Frame& frame);

}  // namespace jaxconv
