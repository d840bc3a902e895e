// Plans a call for this machine, and runs its replicas.
#pragma once

#include <string_view>

#include "core/problem.h"
#include "cpu/planning/plan.h"
#include "cpu/support/isa.h"
#include "cpu/support/parallel.h"

namespace jaxconv::cpu {

const KernelSet& kernels_of(const Plan& plan, const Isa& isa);
Hardware this_hardware(const Isa& isa, int threads);

Plan plan_for(const Problem& problem, const Isa& isa, int threads, std::string_view algorithm);

// Calls `visit` with those for the operands' type.
void with_kernels(const KernelSet& set, DType type, const auto& visit) {
  switch (accumulator_of(type)) {
    case DType::kFloat64: return visit(set.float64);
    case DType::kInt32: return visit(set.int32);
    default: return visit(set.float32);
  }
}

// `plan` is for the current instruction set and all of the pool. Unless the user `insists` on the
// algorithm, it gives way where it would break a promise.
void run(const Call& call, const Plan& plan, std::string_view algorithm, bool insists,
         const Pool& pool);

}  // namespace jaxconv::cpu
