#include <algorithm>
#include <bit>

#include "cuda/planning/planner.h"

namespace jaxconv::cuda {

Candidate<Plan> plan_direct(const Planner& planner) {
  constexpr int64_t kMinPixelsPerThread = 32;
  const Problem& problem = planner.problem;
  const int64_t elements = problem.replicas * problem.result_size();
  if (elements == 0) return {"direct"};
  if (problem.has_tail()) return {"direct", "it runs no tail"};
  Plan plan{.kernel = Kernel::kDirect, .shape = kThreads};
  if (planner.is_wgrad()) {
    plan.shape = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(elements, 32)));
    const int64_t wanted = ceil_div(planner.blocks_to_fill(8), ceil_div(elements, plan.shape));
    const int64_t most = problem.output_pixels() / (kThreads / plan.shape * kMinPixelsPerThread);
    planner.split(plan, std::min(wanted, most), 1, 0);  // its sums have several levels already
  }
  // Beyond 16 waves, blocks loop.
  plan.blocks =
      std::min(ceil_div(elements, plan.shape) * plan.splits.count, planner.blocks_to_fill(8) * 16);
  const double terms = real(problem.replicas) * problem.multiplies();
  return planner.finished("direct", plan,
                          planner.over_threads(plan, 24 * terms + 200 * real(elements), terms));
}

}  // namespace jaxconv::cuda
