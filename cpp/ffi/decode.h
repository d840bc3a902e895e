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

// It leaves the last `others` operands alone.
DecodedCall decode(Pass pass, int version, const Frame& frame, Names activations,
                   size_t others = 0);

}  // namespace jaxconv
