// Everything that a custom call names: its target, its operands and its attributes.
//
// Exported programs hold these names, so a released version never changes. A new one is added
// instead, and legacy/ decodes each older one into the same Call.
//
// A pass takes its two operands, and then those that `addends` names. Its other attributes are the
// geometry below and the Options of decode.h.
//
// `fused_fprop` and `fused_dgrad` are passes with more. If `is_prepared`, the result of `prepare`,
// or its digest, follows the addends. If `has_tail`, a program takes the last `tail_operands`
// operands; see decode_program.h. `taps_last` is as in Problem.
//
// `cached_fprop` and `cached_wgrad` are like those, and take the Front of x after the addends.
// `filled_fprop` takes the value of its Fill there, and its x may be uint8. So does
// `centred_fprop`, whose fill `is_subtracted`.
#pragma once

#include <string_view>

#include "core/names.h"
#include "core/request.h"

namespace jaxconv {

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
Request with_geometry(Request request, Attributes& attributes) {
  request.stride = attributes.per_axis("stride");
  request.dilation = attributes.per_axis("dilation");
  request.pad = attributes.per_axis("pad");
  request.groups = attributes.template get<int64_t>("groups");
  request.flip = attributes.template get<bool>("flip");
  request.highest_precision = attributes.template get<bool>("highest_precision");
  return request;
}

// With the two attributes that version 1 of the passes lacks.
template <class Attributes>
Request with_whole_geometry(Request request, Attributes& attributes) {
  request.extension = attributes.per_axis("extension");
  request.borders = attributes.per_axis("borders");
  return with_geometry(request, attributes);
}

// Those of the generated CUDA kernels.
template <class Attributes>
TailRequest tail_request(const Attributes& attributes, std::string_view head) {
  return {named<Head>("head", head, kHeadNames), attributes.template get<int64_t>("samples"),
          attributes.template get<int64_t>("sums"),
          attributes.template get<int64_t>("summed_row_bytes")};
}

}  // namespace jaxconv
