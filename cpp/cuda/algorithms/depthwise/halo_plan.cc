// Plans the depthwise halo kernels.
#include <algorithm>
#include <cmath>

#include "cuda/algorithms/depthwise/halo_layout.h"
#include "cuda/planning/halo_search.h"

namespace jaxconv::cuda {
namespace {

// One run of positions: with all its taps, or in wgrad with those of one task.
struct RunCost {
  double loads;
  double instructions;  // but for the loads
};

RunCost run_cost(const Geometry& geometry, const DepthwiseLayout& layout, bool is_wgrad) {
  constexpr double kTap = kRun * kQuad + 5;
  const Slide& row = geometry.axes[kRowAxis];
  const double row_taps = real(row.kernel) / row.phases.value;
  const double slides = layout.tap_planes.value;
  if (is_wgrad) {
    const double taps = std::ceil(row_taps / slides / layout.tap_runs.value);
    return {2 * kRun - 1 + taps, 110 + taps * kTap};
  }
  const double rows = real(geometry.taps) / geometry.phases / row_taps;
  return {rows * (slides * (kRun - 1) + 2 * row_taps),
          230 + rows * (40 + 30 * slides + row_taps * kTap)};
}

std::optional<Candidate<Plan>> plan_depthwise_tile(const Planner& planner, const Geometry& geometry,
                                                   const HaloTile& tile) {
  constexpr double kPrologue = 250;
  const DepthwiseLayout layout(planner.problem, geometry, tile);
  const int64_t kinds = planner.problem.replicas * layout.slabs.value *
                        (planner.is_wgrad() ? layout.teams.sets.value : geometry.phases);
  HaloPlan draft{
      planner,
      layout.halo,
      kinds,
      {.kernel = Kernel::kDepthwiseHalo, .halo = tile, .shared_bytes = layout.shared_bytes}};
  if (!draft.fits()) return std::nullopt;

  // Each of the workers is a team of threads that takes a run together.
  int64_t team = tile.units;
  int64_t workers = tile.threads / team;
  draft.plan.blocks = kinds * layout.halo.tiles;
  draft.plan.slots = int64_t{layout.halo.tiles} * geometry.phases;
  if (planner.is_wgrad()) {
    team *= layout.teams.tasks.value;
    workers = std::clamp<int64_t>(planner.partials_that_fit(), 1,
                                  std::min(layout.teams.sharers, layout.items));
    draft.split(workers, 1);
  }

  const int64_t bytes = planner.element_bytes();
  const RunCost run = run_cost(geometry, layout, planner.is_wgrad());
  const double instructions = run.instructions + run.loads * (bytes == 2 ? 6 : 2);
  const double warp_runs = real(layout.items / workers * ceil_div(workers * team, kWarp) +
                                ceil_div(layout.items % workers * team, kWarp));
  // Pixels narrower than the banks avoid conflicts only while a warp goes down one column.
  const bool conflicts =
      layout.source.pixel.pitch * bytes % kDepthBytes != 0 && tile.positions[1] < 4;
  draft.cost = {.instructions = warp_runs * instructions + kPrologue * tile.threads / kWarp,
                .longest = real(ceil_div(layout.items, workers)) * instructions + kPrologue,
                .pipe_cycles = warp_runs * run.loads * real(bytes) * (conflicts ? 2 : 1)};
  draft.cost.add_copies(layout.source, bytes);
  draft.cost.add_copies(layout.other, bytes);
  return draft.finished("depthwise");
}

// A slab's quads: whole sectors of the array, or all of them.
std::set<int> quads_for(const Planner& planner) {
  constexpr int kMostQuads = 32;
  const int64_t quads = planner.problem.groups / kQuad;
  const int sector = static_cast<int>(32 / (kQuad * planner.element_bytes()));
  std::set<int> counts = extents_for(quads, sector, kMostQuads);
  std::erase_if(counts, [&](int count) { return count > std::min<int64_t>(quads, kMostQuads); });
  if (quads <= kMostQuads) counts.insert(static_cast<int>(quads));
  return counts;
}

}  // namespace

Candidate<Plan> plan_depthwise_halo(const Planner& planner) {
  const Problem& problem = planner.problem;
  std::string_view refusal = planner.tuned_refusal();
  if (refusal.empty()) refusal = DepthwiseLayout::refusal(problem);
  if (refusal.empty()) refusal = halo_refusal(problem);
  if (!refusal.empty() || problem.empty()) return {"depthwise", refusal};

  const Geometry geometry(problem, TapOrder::kByOffset);
  const auto window = [&](int i) { return DepthwiseLayout::window(geometry.axes[i]); };
  const Window windows[] = {window(0), window(1), window(2)};
  return TileSearch{geometry, windows, kRun, quads_for(planner)}.cheapest(
      "depthwise",
      [&](const HaloTile& tile) { return plan_depthwise_tile(planner, geometry, tile); });
}

}  // namespace jaxconv::cuda
