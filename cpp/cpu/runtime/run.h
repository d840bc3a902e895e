// Plans a call for this machine, and runs its replicas.
#pragma once

#include "core/fused_call.h"
#include "core/selection.h"
#include "cpu/planning/plan.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/parallel.h"

namespace jaxconv::cpu {

Hardware this_hardware(const Isa& isa, int threads);

void run(const FusedCall& call, const Selection& selection, const Pool& pool);

}  // namespace jaxconv::cpu
