// Plans a call for this machine, and runs its replicas.
#pragma once

#include <string_view>

#include "core/problem.h"
#include "cpu/planning/plan.h"
#include "cpu/support/isa.h"
#include "cpu/support/parallel.h"

namespace jaxconv::cpu {

Hardware this_hardware(const Isa& isa, int threads);

// Unless the user `insists` on the algorithm, it gives way where it would break a promise.
void run(const Call& call, std::string_view algorithm, bool insists, const Pool& pool);

}  // namespace jaxconv::cpu
