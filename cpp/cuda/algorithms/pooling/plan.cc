#include "cuda/planning/planner.h"

namespace jaxconv::cuda {

Candidate<Plan> plan_max_pool_gradient(const Planner& planner) {
  constexpr std::string_view kName = "max_pool_gradient";
  const Problem& problem = planner.problem;
  if (const std::string_view refusal = geometry_refusal(problem); !refusal.empty())
    return {kName, refusal};
  if (problem.summed_row_bytes > 0) return {kName, kNeedsRows};
  if (problem.taps() > UINT8_MAX + 1) return {kName, "it needs windows of at most 256 pixels"};
  if (problem.groups % kQuad != 0) return {kName, "it needs a multiple of 4 channels"};

  const Geometry geometry(problem, TapOrder::kAsStored);
  const Slabs slabs(problem.groups, kQuad);
  Plan plan{.kernel = Kernel::kMaxPoolGradient,
            .shared_bytes = totals_bytes(problem, kThreads),
            .scratch_bytes = problem.replicas * problem.y_size()};
  plan.slots = geometry.phases * ceil_div(geometry.positions, int64_t{slabs.sharers} * kPoolRows);
  plan.blocks = plan.slots * slabs.count.value * problem.replicas;
  if (plan.scratch_bytes / kQuad > kMaxExtent - kThreads)
    return {kName, "it needs fewer than 2^31 quads of dy"};
  return planner.finished(kName, plan, 0);
}

}  // namespace jaxconv::cuda
