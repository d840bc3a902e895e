#include <algorithm>

#include "cuda/planning/geometry.h"
#include "cuda/planning/planner.h"

namespace jaxconv::cuda {
namespace {

std::string_view strips_refusal(const Planner& planner) {
  constexpr int64_t kMaxNarrowGroup = 16;
  constexpr int64_t kMaxFewChannels = 4;
  const Problem& problem = planner.problem;
  const auto [fewer, more] = std::minmax(problem.group_inputs, problem.group_outputs);
  if (fewer > kMaxFewChannels && (problem.groups == 1 || more > kMaxNarrowGroup)) {
    return "it needs groups of at most 4 input or output channels, or several of at most 16";
  }
  return problem.type == DType::kInt8 ? "it needs a float type" : planner.tuned_refusal();
}

bool fits(const Unit& unit, const Geometry& geometry, int64_t element_bytes) {
  const int sources = geometry.sources.value;
  const int targets = geometry.targets.value;
  if (!unit.takes(element_bytes)) return false;
  if (!unit.diagonal) return sources % unit.sources == 0 && targets % unit.targets == 0;
  return sources == 1 && targets == 1 && geometry.target_channels % unit.targets == 0;
}

}  // namespace

Candidate<Plan> plan_strips(const Planner& planner) {
  constexpr std::string_view kName = "depthwise";
  const Problem& problem = planner.problem;
  if (const std::string_view refusal = strips_refusal(planner); !refusal.empty() || problem.empty())
    return {kName, refusal};

  const Geometry geometry(problem, TapOrder::kAsStored);
  const Unit* unit = std::ranges::find_if(kUnits, [&](const Unit& each) {
    return fits(each, geometry, planner.element_bytes()) &&
           (!problem.has_tail() || each.targets == kQuad);
  });
  if (unit == std::end(kUnits)) return {kName, kNeedsQuads};
  const Slide& row = geometry.axes[kRowAxis];
  const int64_t strips =
      geometry.positions / row.positions.value * ceil_div(row.positions.value, kStrip);
  int64_t threads = geometry.target_channels / unit->targets;
  Plan plan{.kernel = Kernel::kDepthwiseStrips, .shape = static_cast<int>(unit - kUnits)};
  if (planner.is_wgrad()) {
    threads *= geometry.taps / row.kernel * ceil_div(row.kernel, kSlidingTaps) *
               (unit->diagonal ? 1 : geometry.sources.value / unit->sources);
    const int64_t wanted = planner.blocks_to_fill(4) * kThreads / (threads * problem.replicas);
    planner.split(plan, std::min(wanted, strips / 4), 1, geometry.positions);
  }
  threads *= planner.is_wgrad() ? plan.splits.count : strips;
  if (threads > kMaxExtent - kThreads) return {kName, "it needs fewer than 2^31 threads"};
  plan.blocks = ceil_div(threads, kThreads) * geometry.phases * problem.replicas;
  if (problem.has_tail()) {
    const Slabs slabs(geometry.target_channels, kQuad);
    plan.slots = ceil_div(strips, slabs.sharers) * geometry.phases;
    plan.blocks = plan.slots * slabs.count.value * problem.replicas;
    plan.shared_bytes = totals_bytes(problem, kThreads);
  }

  const double terms = real(problem.replicas) * problem.multiplies();
  const double loads =
      unit->diagonal ? 0.75 / unit->targets : (1.0 / unit->sources + 1.0 / kStrip) / unit->targets;
  return planner.finished(kName, plan, planner.over_threads(plan, 2 * terms, loads * terms));
}

}  // namespace jaxconv::cuda
