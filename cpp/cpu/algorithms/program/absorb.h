#pragma once

#include "core/problem.h"

namespace jaxconv::cpu {

// The same without its tail, if a register tile can do all that the tail does: a centre, a scale
// and a shift for each channel, and then ReLU or ReLU6. Otherwise it comes back as it is.
Epilogue absorbed(const Epilogue& epilogue);

}  // namespace jaxconv::cpu
