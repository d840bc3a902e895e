// Everything that a custom call names: its target, its operands and its attributes.
//
// Exported programs hold these names, so a released version never changes. A new one is added
// instead, and each older one decodes into the same Call.
//
//   v1  the bias follows the two operands if `has_bias`, and c if `beta` is not zero
//   v2  `addends` names what follows; adds `extension`, `borders`, `channels_first`,
//       `transposed_filter` and `insists`. On the CPU, fprop may give its moments as a second
//       result
//
// `fused_fprop` and `fused_dgrad` are v2 with more. If `is_prepared`, the result of `prepare`, or
// its digest, follows the addends. If `has_tail`, a program takes the last `tail_operands`
// operands; see decode_program.h. `taps_last` is as in Problem.
#pragma once

#include <string_view>

#include "core/request.h"

namespace jaxconv {

inline constexpr int kNewestVersion = 2;  // of the three passes; the other targets are at 1

// An operand of the epilogue.
struct Addend {
  std::string_view name;
  bool per_channel;         // in the accumulator's type, or else like the result in shape and type
  bool multiplies;          // the sums, before the others are added
  std::string_view factor;  // the attribute that scales it, if any
  bool in_place;            // the result takes its memory, so XLA copies one that is still needed
};

// In the order in which they follow a pass's two operands.
inline constexpr Addend kAddends[] = {
    {"scale", true, true, "", false},
    {"bias", true, false, "", false},
    {"c", false, false, "beta", true},
    {"residual", false, false, "", false},
};

// Completes a request from a custom call's attributes, or from Python's for the planner.
template <class Attributes>
Request with_geometry(Request request, Attributes& attributes, int version) {
  request.stride = attributes.per_axis("stride");
  request.dilation = attributes.per_axis("dilation");
  request.pad = attributes.per_axis("pad");
  if (version >= 2) {
    request.extension = attributes.per_axis("extension");
    request.borders = attributes.per_axis("borders");
  }
  request.groups = attributes.template get<int64_t>("groups");
  request.flip = attributes.template get<bool>("flip");
  request.highest_precision = attributes.template get<bool>("highest_precision");
  return request;
}

}  // namespace jaxconv
