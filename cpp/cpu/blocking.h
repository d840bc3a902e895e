// Sizes the chunks, blocks and boxes of a tiling, so that they fit the caches and feed the threads.
#pragma once

#include "cpu/plan.h"
#include "cpu/tiling.h"

namespace jaxconv::cpu {

// `tiling` comes with its correlation and its register tile.
void choose_blocking(const Problem& problem, const Hardware& hardware, Tiling& tiling);

int64_t scratch_bytes(const Problem& problem, const Hardware& hardware, const Tiling& tiling);

}  // namespace jaxconv::cpu
