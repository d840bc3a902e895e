// Plans a call for this machine, and runs its replicas.
#pragma once

#include <string_view>

#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/plan.h"

namespace jaxconv::cpu {

Hardware this_hardware(const Isa& isa, int threads);

void run(const Call& call, std::string_view algorithm, const Pool& pool);

}  // namespace jaxconv::cpu
