// A plan for programs to read. plan.h has it in words.
#pragma once

#include "core/facts.h"
#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

Facts facts(const Plan& plan);

}  // namespace jaxconv::cuda
