#include <algorithm>

#include "cuda/algorithms/depthwise/patch_layout.h"
#include "cuda/planning/planner.h"

namespace jaxconv::cuda {
namespace {

// The weights stay in registers, beside the sums and a few rows of the window.
constexpr int64_t kMostPatchTaps = 49;
constexpr int64_t kMostTapsOfFour = 16;     // with four channels per thread
constexpr int64_t kMostTapsOfSquares = 25;  // with patches of four rows
constexpr int64_t kMostPatchReach = 8;

int patch_width(const Problem& problem) {
  const bool has_room = bytes_of(problem.type) == 2 && problem.taps() <= kMostTapsOfFour;
  return aligned_channels(problem.groups, has_room ? 4 : 2);
}

std::string_view patches_refusal(const Planner& planner) {
  const Problem& problem = planner.problem;
  if (const std::string_view refusal = planner.tuned_refusal(); !refusal.empty()) return refusal;
  if (problem.group_inputs != 1 || problem.group_outputs != 1 || problem.groups % 2 != 0)
    return "it needs an even number of groups, of one channel each";
  if (problem.type == DType::kInt8) return "it needs a float type";
  const Axis& first = problem.axes[0];
  if (first.kernel > 1 || first.stride > 1 || first.pad != 0 || first.input != first.output)
    return "it needs a filter of at most two axes";
  const auto is_wide = [](const Axis& axis) {
    return axis.stride > 2 || axis.reach() > kMostPatchReach;
  };
  if (problem.taps() > kMostPatchTaps || std::ranges::any_of(problem.axes, is_wide))
    return "it needs at most 49 taps, windows of at most 9 pixels and strides of at most 2";
  return "";
}

}  // namespace

PatchLayout::PatchLayout(const Problem& problem)
    : width(patch_width(problem)),
      slabs(problem.groups, width, kPatchThreads),
      patches(narrow(problem.batch * problem.axes[0].input)) {
  const bool is_dgrad = problem.pass == Pass::kDgrad;
  const Axis& rows = problem.axes[1];
  const bool is_one_row = rows.input == 1 && rows.output == 1 && rows.stride == 1;
  for (int i = 0; i < 2; ++i) {
    const Axis& axis = problem.axes[i + 1];
    const int stride = narrow(axis.stride);
    const int height = is_one_row ? 1 : problem.taps() > kMostTapsOfSquares ? 2 : 4;
    const int size = i == 0 ? height : is_one_row ? 8 : 4;
    if (is_dgrad) {
      const int shift = narrow(axis.pad - axis.reach());
      const int residue = (shift % stride + stride) % stride;
      axes[i] = {narrow(axis.kernel), narrow(axis.dilation), 1, stride, residue, size};
      grids[i] = {{}, (shift - residue) / stride, narrow(axis.output), narrow(axis.input)};
    } else {
      axes[i] = {narrow(axis.kernel),      narrow(axis.dilation), stride, 1, 0,
                 greater(size / stride, 1)};
      grids[i] = {{}, narrow(-axis.pad), narrow(axis.input), narrow(axis.output)};
    }
    grids[i].patches = Divisor(ceil_div(grids[i].target, axes[i].size));
    patches *= grids[i].patches.value;
  }
}

Candidate<Plan> plan_patches(const Planner& planner) {
  constexpr std::string_view kName = "depthwise";
  constexpr int64_t kMostTurns = 8;  // of a thread, which share its weights and its totals
  const Problem& problem = planner.problem;
  if (const std::string_view refusal = patches_refusal(planner); !refusal.empty())
    return {kName, refusal};

  const PatchLayout layout(problem);
  const int64_t turns = ceil_div(layout.patches, layout.slabs.sharers);
  const int64_t kinds = layout.slabs.count.value * problem.replicas;
  Plan plan{.kernel = Kernel::kDepthwisePatches,
            .shared_bytes = totals_bytes(problem, kPatchThreads, layout.width)};
  plan.slots = ceil_div(
      turns, std::clamp<int64_t>(turns * kinds / planner.blocks_to_fill(24), 1, kMostTurns));
  plan.blocks = plan.slots * kinds;

  const PatchAxis(&axes)[2] = layout.axes;
  const double patches = real(layout.patches) * real(problem.replicas * problem.groups);
  const double loads = patches * axes[0].window() * axes[1].window() / layout.width;
  const double products =
      patches * axes[0].size * axes[1].size * real(problem.taps()) / (axes[0].down * axes[1].down);
  return planner.finished(kName, plan, planner.over_threads(plan, 1.5 * products, loads));
}

}  // namespace jaxconv::cuda
