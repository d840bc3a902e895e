#include "cuda/planning/planner.h"

#include <algorithm>
#include <cmath>

#include "cuda/planning/geometry.h"

namespace jaxconv::cuda {
namespace {

constexpr double kLaunchCycles = 4000;

// These have x.0 capabilities, with the faster memory and tensor cores, and real float64.
bool is_data_centre(const Device& device) {
  return device.compute_capability % 10 == 0 && device.compute_capability < 120;
}

}  // namespace

int64_t partial_bytes(const Problem& problem) {
  return problem.w_size() * bytes_of(accumulator_of(problem.type));
}

// Threads share an element as long as that fills the card. Loads cover a sector, unless that would
// leave each thread many of them.
int adder_width(int64_t elements, int64_t partials, const Device& device) {
  const int narrowest = partials > 1024 ? 1 : 8;
  int width = kThreads;
  while (width > narrowest && elements / width < int64_t{4} * device.multiprocessors &&
         kThreads / width < partials) {
    width /= 2;
  }
  return width;
}

int64_t Planner::resident_blocks(int64_t shared_bytes, int64_t most) const {
  constexpr int64_t kReserved = 1 << 10;  // by the driver, per block
  return std::clamp<int64_t>((device.shared_bytes + kReserved) / (shared_bytes + kReserved), 1,
                             most);
}

double Planner::multiplies_per_cycle(Engine engine) const {
  const bool data_centre = is_data_centre(device);
  if (problem.type == DType::kFloat64) return !data_centre ? 2 : engine == Engine::kFma ? 32 : 64;
  if (engine == Engine::kFma) return device.compute_capability <= kAmpere ? 48 : 96;
  const double bytes = engine == Engine::kWgmma              ? 4096
                       : !data_centre                        ? 512
                       : device.compute_capability > kAmpere ? 2400
                                                             : 2048;
  return bytes / real(element_bytes());
}

double Planner::memory_cycles() const {
  const double bytes_per_cycle = is_data_centre(device) ? 13 : 4;
  const double images = real(problem.replicas) * (real(problem.x_size()) + real(problem.y_size()));
  const double elements = images + real(problem.filters()) * real(problem.w_size());
  return elements * real(element_bytes()) / bytes_per_cycle / device.multiprocessors;
}

std::string_view Planner::tuned_refusal() const {
  const std::string_view refusal = geometry_refusal(problem);
  if (!refusal.empty() || is_wgrad()) return refusal;
  const bool transposed = problem.pass == Pass::kDgrad;
  int64_t depth = transposed ? problem.group_outputs : problem.group_inputs;
  for (const Axis& axis : problem.axes)
    depth *= transposed ? ceil_div(axis.kernel, axis.stride) : axis.kernel;
  return depth > kMaxDepth ? "it needs sums of at most 65,536 terms" : "";
}

std::string_view Planner::tensor_core_refusal() const {
  if (device.compute_capability < kAmpere)
    return "it needs a card and a build of compute capability 8.0";
  if (problem.type == DType::kInt8) return "it needs a float type";
  if (problem.type == DType::kFloat32 && problem.highest_precision)
    return "it rounds float32 to TF32, which the highest precision rules out";
  return tuned_refusal();
}

int64_t Planner::partials_that_fit() const {
  return std::min(workspace / (problem.replicas * partial_bytes(problem)), kMaxPartials);
}

void Planner::split(Plan& plan, int64_t count, int64_t sharers, int64_t terms) const {
  Splits& splits = plan.splits;
  const int64_t room = partials_that_fit();
  splits.sharers = sharers;
  splits.count = std::max<int64_t>(std::min(count, room / sharers), 1);
  if (room >= sharers && accumulator_of(problem.type) == DType::kFloat32)
    splits.rounds = std::max<int64_t>(ceil_div(terms, splits.count * kMaxRunningPixels), 1);
  if (!splits.need_workspace()) return;

  plan.scratch_bytes = splits.partials() * problem.replicas * partial_bytes(problem);
  splits.adder_width = adder_width(problem.replicas * problem.w_size(), splits.partials(), device);
}

double Planner::over_threads(const Plan& plan, double instructions, double loads) const {
  constexpr double kLoadsPerCycle = 16;
  const double throughput =
      instructions / multiplies_per_cycle(Engine::kFma) + loads / kLoadsPerCycle;
  const double latency = loads / real(plan.blocks * kThreads) * kMemoryLatency / 16;
  return std::max(throughput / real(std::min(plan.blocks, blocks_to_fill(1))), latency);
}

Candidate<Plan> Planner::finished(std::string_view algorithm, const Plan& plan,
                                  double cycles) const {
  if (plan.blocks > kMaxExtent) return {algorithm, "it needs fewer than 2^31 blocks"};
  if (problem.has_tail() && workspace_used(problem, plan) > workspace)
    return {algorithm, "it needs a larger workspace"};
  // Memory and arithmetic overlap, but not entirely.
  const double overlapped = std::cbrt(std::pow(cycles, 3) + std::pow(memory_cycles(), 3));
  const double launches = real(plan.splits.rounds + (plan.scratch_bytes > 0));
  const double scratch =
      real(2 * (plan.splits.rounds * plan.scratch_bytes + plan.slots * slot_bytes(problem))) /
      (kL2BytesPerCycle / 2 * device.multiprocessors);
  return {algorithm, "", overlapped + launches * kLaunchCycles + scratch, plan};
}

double roofline_cycles(const Problem& problem, const Device& device) {
  const Planner planner{problem, device, 0};
  const Engine engine = !planner.tensor_core_refusal().empty() ? Engine::kFma
                        : device.compute_capability == kHopper ? Engine::kWgmma
                                                               : Engine::kMma;
  // Depthwise layers have no matrices to multiply.
  const bool is_depthwise = problem.group_inputs * problem.group_outputs == 1;
  const double rate =
      planner.multiplies_per_cycle(is_depthwise ? Engine::kFma : engine) * device.multiprocessors;
  return kLaunchCycles +
         std::max(planner.memory_cycles(), real(problem.replicas) * problem.multiplies() / rate);
}

}  // namespace jaxconv::cuda
