#pragma once

#include <optional>

#include "core/problem.h"
#include "core/program.h"
#include "core/rescaling.h"

namespace jaxconv::cpu {

// Moves the start of a tail into the epilogue, if that is all that the stored result needs: a
// centre, a scale and a shift for each channel, a residual, and then ReLU, ReLU6 or SiLU. It
// returns whether it did. The tail is then what remains, and may have no code.
bool absorb_tail(Call& call, Program& tail);

// Likewise for the tail of a quantised layer. The epilogue must then point to what this returns.
std::optional<Rescaling> absorb_rescaling(Call& call, Program& tail);

}  // namespace jaxconv::cpu
