// Decodes the tail of the targets `tailed_*`. See core/tail.h.
//
// The attribute `tail_operands` names those that follow the first two. A vector is [channels], or
// [samples, channels] if the tail goes `by_sample`. The results are v, any kept value, any sums and
// the workspace. No export names these targets, since a tail is chosen for the card at hand.
#pragma once

#include "core/tail.h"
#include "ffi/frame.h"

namespace jaxconv {

size_t count_tail_operands(const Frame& frame);

// Also gives the problem its tail.
Tail decode_tail(const Frame& frame, Problem& problem);

}  // namespace jaxconv
