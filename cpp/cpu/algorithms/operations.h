// What surrounds a convolution. These have one way to run, so they need no planner.
#pragma once

#include "core/causal.h"
#include "core/concatenation.h"
#include "core/pooling.h"
#include "core/program.h"
#include "cpu/support/isa.h"
#include "cpu/support/parallel.h"

namespace jaxconv::cpu {

void run_program(const Program& program, const Pool& pool);
void max_pool(const MaxPool& job, const Pool& pool);
void max_pool_gradient(const MaxPool& job, const Program* tail, const Pool& pool);
void concatenate(const Concatenation& job, const Pool& pool);
void causal(const Causal& job, const Pool& pool);  // or its gradient, if it has dy

}  // namespace jaxconv::cpu
