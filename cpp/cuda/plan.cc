#include "cuda/plan.h"

#include <algorithm>
#include <bit>

namespace jaxconv::cuda {
namespace {

constexpr int64_t kMinWorkspace = 256;
constexpr int64_t kMaxWorkspace = int64_t{16} << 20;
constexpr int64_t kMaxSplits = 512;
constexpr int64_t kResidentBlocks = 8;  // per multiprocessor
constexpr int64_t kMaxWaves = 16;       // beyond them, blocks loop
constexpr int64_t kMinPixelsPerThread = 32;
constexpr int64_t kCoalescedElements = 32;

int64_t partial_bytes(const Problem& problem) {
  return problem.w_size() * bytes_of(accumulator_of(problem.type));
}

Candidate<Plan> direct(const Problem& problem, const Device& device, int64_t workspace) {
  const int64_t elements = problem.replicas * problem.result_size();
  const int64_t wave = kResidentBlocks * device.multiprocessors;
  Plan plan;
  if (problem.pass == Pass::kWgrad && elements > 0) {
    plan.block_elements = static_cast<int>(
        std::bit_ceil(static_cast<uint64_t>(std::min(elements, kCoalescedElements))));
    const int64_t sharers = kDirectThreads / plan.block_elements;
    const int64_t partial = problem.replicas * partial_bytes(problem);
    plan.splits =
        std::max<int64_t>(1, std::min({ceil_div(wave, ceil_div(elements, plan.block_elements)),
                                       problem.output_pixels() / (sharers * kMinPixelsPerThread),
                                       workspace / partial, kMaxSplits}));
    if (plan.splits > 1) plan.scratch_bytes = plan.splits * partial;
  }
  plan.blocks = std::min(ceil_div(elements, plan.block_elements) * plan.splits, kMaxWaves * wave);
  // Two loads per multiplication, at about 16 a cycle.
  return {"direct", "", problem.multiplies() / (8.0 * device.multiprocessors), plan};
}

}  // namespace

int64_t workspace_bytes(const Problem& problem) {
  if (problem.pass != Pass::kWgrad || problem.w_size() == 0) return kMinWorkspace;
  const int64_t splits = std::min(kMaxSplits, kMaxWorkspace / partial_bytes(problem));
  return splits < 2 ? kMinWorkspace : round_up(splits * partial_bytes(problem), kMinWorkspace);
}

std::array<Candidate<Plan>, 1> candidates(const Problem& problem, const Device& device,
                                          int64_t workspace) {
  return {direct(problem, device, workspace)};
}

std::string describe(const Plan& plan) {
  std::string text = std::to_string(plan.blocks) + " blocks of " +
                     std::to_string(plan.block_elements) + " elements";
  if (plan.splits > 1) text += ", " + std::to_string(plan.splits) + " splits";
  return text;
}

}  // namespace jaxconv::cuda
