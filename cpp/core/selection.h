// How a call wants its algorithm chosen.
#pragma once

#include <string_view>

#include "core/borders.h"

namespace jaxconv {

struct Selection {
  std::string_view algorithm = "auto";
  bool insists = false;    // the user named it; a measured winner gives way to keep a promise
  bool is_causal = false;  // along some axis, a later input must not even round an earlier result
  Borders borders{};       // not every algorithm can read others than zeros
  bool channels_first = false;     // x and y are [*batch, channels, *pixels], which few can read
  bool transposed_filter = false;  // w is [*kernel, outputs, inputs], likewise
};

}  // namespace jaxconv
