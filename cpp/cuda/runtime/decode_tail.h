// Decodes what the targets `generated_*` have beyond their heads.
//
// The attributes `image`, `digest`, `kernel` and `entries` are those of `loaded`. The tail's
// operands are the last `tail_operands`. Each is [samples, pixels, channels], with axes of 1 where
// it does not vary, or has any shape if it fills all three. The results are its stores, likewise,
// then its `sums` as one array [samples, sums, channels] if it has any, and then the workspace.
//
// No export names these targets, since their code is for the card at hand.
#pragma once

#include "cuda/algorithms/algorithms.h"
#include "ffi/frame.h"

namespace jaxconv::cuda {

const Generated& generated_code(const Frame& frame);

// The problem must have its tail already. Its operands go to the places from `first_place` on.
Tail decode_tail(const Frame& frame, const Problem& problem, int first_place);

}  // namespace jaxconv::cuda
