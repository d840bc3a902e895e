#include "cuda/planning/plan.h"

#include <algorithm>

#include "cuda/algorithms/mma/bundles.h"
#include "cuda/planning/geometry.h"
#include "cuda/planning/planner.h"

namespace jaxconv::cuda {
namespace {

// Any good plan has fewer slots. A small problem gets room for a bad one too.
int64_t room_for_slots(const Problem& problem) {
  constexpr int64_t kLeastPixels = 32;
  constexpr int64_t kSpare = 256 << 10;
  if (problem.tail_sums == 0) return 0;
  const int64_t pixels = problem.result_size() / problem.result_channels();
  return (pixels / kLeastPixels + 2) * slot_bytes(problem) + kSpare;
}

}  // namespace

int64_t workspace_used(const Problem& problem, const Plan& plan) {
  return round_up(plan.scratch_bytes, kWorkspaceAlignment) + plan.slots * slot_bytes(problem);
}

int64_t workspace_bytes(const Problem& problem, int64_t replicas) {
  if (problem.w_size() == 0 || replicas < 1) return kWorkspaceAlignment;
  const int64_t filter = partial_bytes(problem);
  // A lone filter always gets room for one copy, which a long sum or wgmma's TF32 needs.
  const int64_t copies =
      std::clamp<int64_t>(kMaxWorkspace / replicas / filter, replicas == 1, kMaxPartials);
  int64_t bytes = 1;
  if (problem.head == Head::kMaxPoolGradient) {
    bytes = problem.replicas * problem.y_size();
  } else if (problem.pass == Pass::kWgrad) {
    bytes = std::max(bytes, copies * filter);
  } else if (problem.head != Head::kNothing) {
    Problem sample = problem;
    sample.batch = sample.replicas = 1;
    if (problem.pass == Pass::kFprop && problem.type == DType::kFloat32 && copies > 0)
      bytes = filter;
    if (!sample.empty() && geometry_refusal(sample).empty() && Bundles::refusal(sample).empty())
      bytes = std::max(bytes, Bundles(sample).packed_bytes());
    if (problem.has_tail()) bytes *= problem.filters();
  }
  return round_up(bytes, kWorkspaceAlignment) + room_for_slots(problem);
}

std::vector<Candidate<Plan>> candidates(const Problem& problem, const Device& device,
                                        int64_t workspace) {
  const Planner planner{problem, device, workspace};
  if (problem.head == Head::kMaxPoolGradient) return {plan_max_pool_gradient(planner)};
  if (problem.head == Head::kNothing) return {plan_program(planner)};
  std::vector<Candidate<Plan>> all{plan_direct(planner)};
  // Filters of one channel often take small differences, which TF32 would swamp.
  const bool is_stencil =
      problem.type == DType::kFloat32 && problem.group_inputs == 1 && problem.group_outputs == 1;
  const auto offer = [&](Candidate<Plan> candidate, const char* variant) {
    if (variant) candidate.variant = variant;
    if (variant && problem.summed_row_bytes > 0) candidate.refusal = kNeedsRows;
    if (is_stencil && candidate.algorithm == "mma") candidate.automatic = false;
    // An empty problem has only an epilogue, which any algorithm leaves to the direct kernel.
    if (problem.empty()) {
      candidate.plan = all.front().plan;
      candidate.cycles = all.front().cycles;
    }
    all.push_back(std::move(candidate));
  };
  for (int index = 0; index < std::ssize(kGemmTiles); ++index) {
    if (!kGemmTiles[index].takes(planner.element_bytes())) continue;
    offer(plan_gemm(planner, index), nullptr);
    if (auto boxed = with_boxed_stores(planner, all.back())) all.push_back(*std::move(boxed));
  }
  if (accumulator_of(problem.type) != DType::kFloat32)
    all.push_back({"wgmma", "it needs float32, bfloat16 or float16"});
  offer(plan_mma_halo(planner), "halo");
  offer(plan_strips(planner), "strips");
  offer(plan_depthwise_halo(planner), "halo");
  if (problem.has_tail()) offer(plan_patches(planner), "patches");
  return all;
}

}  // namespace jaxconv::cuda
