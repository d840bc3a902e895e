// Plans the implicit GEMM, for each of its tiles.
#include <algorithm>

#include "cuda/algorithms/wgmma/tensor_map.h"
#include "cuda/planning/gemm_shape.h"
#include "cuda/planning/planner.h"

namespace jaxconv::cuda {
namespace {

std::string_view refusal_of(const Planner& planner, const GemmTile& tile) {
  if (tile.engine == Engine::kWgmma && planner.device.compute_capability != kHopper)
    return "it needs compute capability 9.0";
  const std::string_view refusal =
      tile.engine == Engine::kFma ? planner.tuned_refusal() : planner.tensor_core_refusal();
  if (!refusal.empty()) return refusal;
  const Problem& problem = planner.problem;
  if (problem.has_tail() && problem.result_channels() / problem.groups % kQuad != 0)
    return kNeedsQuads;
  if (problem.summed_row_bytes > 0) {
    const bool fits = tile.engine != Engine::kWgmma || problem.summed_row_bytes <= 4 * kSlabColumns;
    if (!fits || problem.groups > 1 || problem.result_channels() > tile.columns) return kNeedsRows;
  }
  return tile.shared_bytes() > planner.device.shared_bytes ? "it needs more shared memory" : "";
}

int64_t transposed_filter_bytes(const Problem& problem) {
  const bool transposes = problem.pass == Pass::kFprop && problem.type == DType::kFloat32;
  return transposes ? problem.filters() * partial_bytes(problem) : 0;
}

// Why wgmma leaves a problem to mma; empty if it does not.
std::string_view substitution_of(const Planner& planner, const GemmShape& shape) {
  const Problem& problem = shape.problem;
  const int64_t chunk = kAccessBytes / planner.element_bytes();
  if (shape.is_wgrad() && problem.type == DType::kFloat32) return "wgmma cannot transpose TF32";
  if (problem.group_inputs % chunk != 0 || problem.group_outputs % chunk != 0)
    return "its channels are not whole 16 bytes";
  // Or a step would take in another's pixels, and with them perhaps a NaN.
  if (shape.is_wgrad() ? problem.replicas > 1 && shape.depth % shape.step_depth != 0
                       : problem.groups > 1 && shape.tap_rows != shape.geometry.sources.value) {
    return "its groups or replicas are not whole steps";
  }
  if (problem.replicas * std::max(problem.batch, problem.taps()) > kMaxExtent / 2 ||
      shape.geometry.taps * shape.tap_rows > kMaxExtent / 2 ||
      shape.geometry.source_size / problem.batch * planner.element_bytes() >= int64_t{1} << 40) {
    return "it is too large for the copy engine";
  }
  if (transposed_filter_bytes(problem) > planner.workspace)
    return "the workspace has no room to transpose w";
  return windows_refusal(shape.geometry);
}

// Each thread copies for itself, and a block stores while the others of its multiprocessor
// multiply.
double block_cycles(const Planner& planner, const GemmShape& shape, const GemmTile& tile,
                    double steps) {
  constexpr double kCopiesPerCycle = 8;
  const auto copies = [&](int rows, int64_t channels) {
    return rows * real(shape.step_depth) / access_elements(channels, planner.element_bytes());
  };
  const double results = tile.rows * tile.columns;
  const double step =
      std::max({results * real(shape.step_depth) / planner.multiplies_per_cycle(tile.engine),
                tile.stage_bytes() / kL2BytesPerCycle,
                (copies(tile.rows, shape.geometry.sources.value) +
                 copies(tile.columns, shape.problem.group_outputs)) /
                    kCopiesPerCycle});
  return steps * step + results / 16;
}

double warpgroup_cycles(const Planner& planner, const GemmShape& shape, const GemmTile& tile,
                        double steps) {
  constexpr double kCopyBytesPerCycle = 56;
  const double results = tile.rows * tile.columns;
  const double multiplying =
      steps * std::max(results * real(shape.step_depth) / planner.multiplies_per_cycle(tile.engine),
                       tile.stage_bytes() / kCopyBytesPerCycle);
  const double storing = results * (shape.is_wgrad() ? 4 : real(planner.element_bytes())) / 24;
  return tile.warp_rows < kConsumerWarps ? std::max(multiplying, storing) + storing / 4
                                         : multiplying + storing;
}

Candidate<Plan> plan_tile(const Planner& planner, int index, const GemmShape& shape) {
  constexpr Kernel kByEngine[] = {Kernel::kImplicitGemm, Kernel::kMma, Kernel::kWgmma};
  const GemmTile& tile = kGemmTiles[index];
  const bool is_wgmma = tile.engine == Engine::kWgmma;
  const int64_t resident = is_wgmma ? 1 : planner.resident_blocks(tile.shared_bytes(), 4);
  const int64_t steps = ceil_div(shape.depth, shape.geometry.phases * shape.step_depth);
  Plan plan{.kernel = kByEngine[static_cast<int>(tile.engine)],
            .shape = index,
            .shared_bytes = tile.shared_bytes()};
  if (shape.is_wgrad()) {
    const int64_t wanted = planner.blocks_to_fill(resident) / shape.tiles();
    planner.split(plan, std::min(wanted, steps / tile.stages), 1, shape.depth);
  } else if (is_wgmma) {
    plan.scratch_bytes = transposed_filter_bytes(shape.problem);
  }
  plan.slots = shape.row_tiles * shape.geometry.phases * tile.teams();
  plan.tiles = shape.tiles() * plan.splits.count;
  if (plan.tiles > kMaxExtent - planner.device.multiprocessors)
    return {tile.algorithm(), "it needs fewer than 2^31 tiles"};
  plan.blocks = is_wgmma ? std::min(plan.tiles, planner.blocks_to_fill(1)) : plan.tiles;

  const double own_steps = real(ceil_div(steps, plan.splits.count));
  const int64_t turns = ceil_div(plan.tiles, planner.device.multiprocessors);
  const double cycles =
      real(turns) * (is_wgmma ? warpgroup_cycles : block_cycles)(planner, shape, tile, own_steps);
  const int64_t cold_starts = is_wgmma ? 1 : ceil_div(turns, resident);
  return planner.finished(tile.algorithm(), plan, cycles + real(cold_starts) * 2 * kMemoryLatency);
}

Candidate<Plan> substituted(const Planner& planner, std::string_view reason) {
  Candidate<Plan> best{"wgmma", "mma, which would stand in for it, cannot run this"};
  for (int index = 0; index < std::ssize(kGemmTiles); ++index) {
    if (kGemmTiles[index].engine != Engine::kMma) continue;
    const Candidate<Plan> candidate = plan_gemm(planner, index);
    if (is_better(candidate, best)) best = candidate;
  }
  best.algorithm = "wgmma";
  best.plan.substitution = reason;
  best.automatic = false;
  best.is_substitute = true;
  return best;
}

}  // namespace

Candidate<Plan> plan_gemm(const Planner& planner, int tile_index) {
  const GemmTile& tile = kGemmTiles[tile_index];
  const bool is_wgmma = tile.engine == Engine::kWgmma;
  Candidate<Plan> candidate{tile.algorithm(), refusal_of(planner, tile)};
  if (candidate.refusal.empty() && !planner.problem.empty()) {
    const GemmShape shape(planner.problem, tile);
    const std::string_view substitution = is_wgmma ? substitution_of(planner, shape) : "";
    candidate = substitution.empty() ? plan_tile(planner, tile_index, shape)
                                     : substituted(planner, substitution);
  }
  candidate.automatic &= !is_wgmma;  // it runs by name, once a trial on the card has checked it
  candidate.variant = std::to_string(tile.rows) + "x" + std::to_string(tile.columns);
  return candidate;
}

std::optional<Candidate<Plan>> with_boxed_stores(const Planner& planner,
                                                 Candidate<Plan> candidate) {
  const Problem& problem = planner.problem;
  if (candidate.plan.kernel != Kernel::kWgmma || !candidate.refusal.empty() || planner.is_wgrad() ||
      planner.element_bytes() != 2 || problem.has_tail()) {
    return std::nullopt;
  }
  // A box is whole rows of one matrix, and must not reach into another group's channels.
  const Geometry geometry = GemmShape(problem, kGemmTiles[candidate.plan.shape]).geometry;
  const bool has_gaps =
      geometry.target_size != int64_t{geometry.positions} * geometry.target_channels;
  if (geometry.phases > 1 || has_gaps || geometry.target_size * 2 >= int64_t{1} << 40 ||
      (problem.groups > 1 && geometry.targets.value % kSlabColumns != 0)) {
    return std::nullopt;
  }
  candidate.plan.stores_boxes = true;
  candidate.variant += "+tma";
  return candidate;
}

}  // namespace jaxconv::cuda
