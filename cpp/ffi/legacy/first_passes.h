// Decodes version 1 of the three passes, which exported programs may name.
//
// The bias follows the two operands if `has_bias`, and c if `beta` is not zero. Any algorithm but
// "auto" is insisted on. The other options came with version 2.
#pragma once

#include "ffi/decode.h"

namespace jaxconv {

inline Options first_options_of(const Frame& frame) {
  constexpr std::string_view kNames[2][2] = {{"", "c"}, {"bias", "bias c"}};
  return {.addends = kNames[frame.get<bool>("has_bias") ? 1 : 0][frame.get<double>("beta") != 0],
          .insists = frame.get<std::string_view>("algorithm") != "auto"};
}

}  // namespace jaxconv
