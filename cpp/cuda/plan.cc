#include "cuda/plan.h"

#include <algorithm>
#include <bit>

#include "cuda/bundles.h"
#include "cuda/geometry.h"
#include "cuda/planner.h"

namespace jaxconv::cuda {
namespace {

// For kernels whose threads work alone. Too few of them cannot hide the latency of their loads.
double over_threads(const Planner& planner, const Plan& plan, double instructions, double loads) {
  constexpr double kLoadsPerCycle = 16;
  const double throughput =
      instructions / planner.multiplies_per_cycle(Engine::kFma) + loads / kLoadsPerCycle;
  const double latency = loads / real(plan.blocks * kThreads) * kMemoryLatency / 16;
  return std::max(throughput / real(std::min(plan.blocks, planner.blocks_to_fill(1))), latency);
}

Candidate<Plan> plan_direct(const Planner& planner) {
  constexpr int64_t kMinPixelsPerThread = 32;
  const Problem& problem = planner.problem;
  const int64_t elements = problem.replicas * problem.result_size();
  if (elements == 0) return {"direct"};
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
                          over_threads(planner, plan, 24 * terms + 200 * real(elements), terms));
}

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

Candidate<Plan> plan_strips(const Planner& planner) {
  constexpr std::string_view kName = "depthwise";
  const Problem& problem = planner.problem;
  if (const std::string_view refusal = strips_refusal(planner); !refusal.empty() || problem.empty())
    return {kName, refusal};

  const Geometry geometry(problem, TapOrder::kAsStored);
  const Unit* unit = std::ranges::find_if(
      kUnits, [&](const Unit& each) { return fits(each, geometry, planner.element_bytes()); });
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

  const double terms = real(problem.replicas) * problem.multiplies();
  const double loads =
      unit->diagonal ? 0.75 / unit->targets : (1.0 / unit->sources + 1.0 / kStrip) / unit->targets;
  return planner.finished(kName, plan, over_threads(planner, plan, 2 * terms, loads * terms));
}

std::string describe(const HaloTile& tile) {
  std::string text = std::to_string(tile.samples);
  for (const int positions : tile.positions) text += "x" + std::to_string(positions);
  return text + " positions by " + std::to_string(tile.units);
}

}  // namespace

int64_t workspace_bytes(const Problem& problem, int64_t replicas) {
  constexpr int64_t kAlignment = 256;
  if (problem.w_size() == 0 || replicas < 1) return kAlignment;
  const int64_t filter = partial_bytes(problem);
  // A lone filter always gets room for one copy, which a long sum or wgmma's TF32 needs.
  const int64_t copies =
      std::clamp<int64_t>(kMaxWorkspace / replicas / filter, replicas == 1, kMaxPartials);
  int64_t bytes = 1;
  if (problem.pass == Pass::kWgrad) {
    bytes = std::max(bytes, copies * filter);
  } else {
    Problem sample = problem;
    sample.batch = sample.replicas = 1;
    if (problem.pass == Pass::kFprop && problem.type == DType::kFloat32 && copies > 0)
      bytes = filter;
    if (!sample.empty() && geometry_refusal(sample).empty() && Bundles::refusal(sample).empty())
      bytes = std::max(bytes, Bundles(sample).packed_bytes());
  }
  return round_up(bytes, kAlignment);
}

std::vector<Candidate<Plan>> candidates(const Problem& problem, const Device& device,
                                        int64_t workspace) {
  const Planner planner{problem, device, workspace};
  std::vector<Candidate<Plan>> all{plan_direct(planner)};
  // Filters of one channel often take small differences, which TF32 would swamp.
  const bool is_stencil =
      problem.type == DType::kFloat32 && problem.group_inputs == 1 && problem.group_outputs == 1;
  const auto offer = [&](Candidate<Plan> candidate, const char* variant) {
    if (variant) candidate.variant = variant;
    if (is_stencil && candidate.algorithm == "mma") candidate.automatic = false;
    // An empty problem has only an epilogue, which any algorithm leaves to the direct kernel.
    if (problem.empty()) {
      candidate.plan = all.front().plan;
      candidate.cycles = all.front().cycles;
    }
    all.push_back(std::move(candidate));
  };
  for (int index = 0; index < std::ssize(kGemmTiles); ++index) {
    if (kGemmTiles[index].takes(planner.element_bytes())) offer(plan_gemm(planner, index), nullptr);
  }
  if (accumulator_of(problem.type) != DType::kFloat32)
    all.push_back({"wgmma", "it needs float32, bfloat16 or float16"});
  offer(plan_mma_halo(planner), "halo");
  offer(plan_strips(planner), "strips");
  offer(plan_depthwise_halo(planner), "halo");
  return all;
}

std::string describe(const Plan& plan) {
  using std::to_string;
  std::string text = to_string(plan.blocks) + " blocks";
  if (plan.kernel == Kernel::kDepthwiseStrips) {
    const Unit& unit = kUnits[plan.shape];
    text += ", " + to_string(unit.targets) + " channels per thread";
    if (!unit.diagonal) text += " fed by " + to_string(unit.sources) + " at a time";
  } else if (plan.halo.threads > 0) {
    text += " of " + to_string(plan.halo.threads) + " threads, tiles of " + describe(plan.halo) +
            (plan.kernel == Kernel::kMmaHalo ? " bundles" : " quads");
  } else if (plan.tiles > 0) {
    const GemmTile& tile = kGemmTiles[plan.shape];
    text += " of " + to_string(tile.rows) + "x" + to_string(tile.columns) + ", " +
            to_string(tile.stages) + " stages";
    if (plan.tiles > plan.blocks) text += ", " + to_string(plan.tiles) + " tiles";
  }
  if (plan.shared_bytes > 0) text += ", " + to_string(plan.shared_bytes) + " shared bytes";
  if (plan.splits.partials() > 1) text += ", " + to_string(plan.splits.partials()) + " splits";
  if (plan.splits.rounds > 1) text += ", " + to_string(plan.splits.rounds) + " rounds";
  if (plan.substitution.empty()) return text;
  return "mma stands in, since " + std::string(plan.substitution) + ": " + text;
}

}  // namespace jaxconv::cuda
