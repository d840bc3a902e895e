// Tells how evenly a few threads can share a small fprop or dgrad.
#pragma once

#include "cpu/algorithms/implicit_gemm/plan.h"

namespace jaxconv::cpu {

// Whether another cut is worth looking for. For many threads, the planner tries several itself.
bool has_few_items(const Tiling& tiling, const Problem& problem, const Hardware& hardware);

// The cycles of the busiest thread, times the threads. Unlike a plan's work, they count what each
// item takes to start and to fetch.
double elapsed_cycles(const Tiling& tiling, const Problem& problem, const Hardware& hardware);

}  // namespace jaxconv::cpu
