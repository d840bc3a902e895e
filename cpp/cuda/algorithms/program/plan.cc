#include <algorithm>

#include "cuda/planning/planner.h"

namespace jaxconv::cuda {

Candidate<Plan> plan_program(const Planner& planner) {
  constexpr std::string_view kName = "program";
  constexpr int64_t kLeastTurns = 4;   // of a thread, so that a slot is small beside its pixels
  constexpr int64_t kMostTurns = 256;  // so that no running sum is long
  const Problem& problem = planner.problem;
  if (const std::string_view refusal = geometry_refusal(problem); !refusal.empty())
    return {kName, refusal};
  if (problem.summed_row_bytes > 0) return {kName, kNeedsRows};

  const int width =
      aligned_channels(problem.groups, narrow(kAccessBytes / planner.element_bytes()));
  const Slabs slabs(problem.groups, width);
  const int64_t turns = ceil_div(problem.output_pixels(), int64_t{slabs.sharers} * kProgramRows);
  const int64_t kinds = slabs.count.value * problem.replicas;
  Plan plan{.kernel = Kernel::kProgram,
            .shape = width,
            .shared_bytes = totals_bytes(problem, kThreads, width)};
  plan.slots = std::clamp(ceil_div(planner.blocks_to_fill(16), kinds), ceil_div(turns, kMostTurns),
                          ceil_div(turns, kLeastTurns));
  plan.blocks = plan.slots * kinds;
  return planner.finished(kName, plan, 0);
}

}  // namespace jaxconv::cuda
