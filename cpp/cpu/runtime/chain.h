#pragma once

#include "core/chain.h"
#include "cpu/support/parallel.h"

namespace jaxconv::cpu {

// One thread runs all stages of a band, each as a small call of its own.
void run_chain(const Chain& chain, const Pool& pool);

}  // namespace jaxconv::cpu
