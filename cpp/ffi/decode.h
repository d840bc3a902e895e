// Decodes the custom call of a pass. See table.h.
#pragma once

#include "core/names.h"
#include "core/problem.h"
#include "core/request.h"
#include "ffi/frame.h"

namespace jaxconv {

struct DecodedCall {
  Call call;
  std::string_view algorithm;
  bool insists;  // the user named it; a measured winner gives way to keep a promise
};

// What a pass takes after its addends, to complete x.
enum class Extra : uint8_t { kNone, kFront, kFill, kZeroPoint };

// The attributes in which the versions and the kinds of a pass's target differ.
struct Options {
  std::string_view addends = {};  // the names of what follows the two operands, between spaces
  bool insists = false;
  Extents extension = {};
  Extents borders = {};
  bool channels_first = false;
  bool transposed_filter = false;

  // Only the fused targets have these.
  size_t other_operands = 0;   // the last ones, which `decode` leaves alone
  Extra extra = Extra::kNone;  // which is the first of those
  bool taps_last = false;
  bool has_tail = false;  // which may have the sums of int8 in float32, as it would read them
};

// Those of the newest version.
Options options_of(const Frame& frame);

DecodedCall decode(Pass pass, const Frame& frame, const Options& options, Names activations);

// For the target `prepare`, whose attributes give the pass and the shapes of x and y.
Call decode_preparation(const Frame& frame);

}  // namespace jaxconv
