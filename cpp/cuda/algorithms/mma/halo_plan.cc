// Plans the mma halo kernels.
#include <algorithm>

#include "cuda/algorithms/mma/bundles.h"
#include "cuda/planning/halo_search.h"

namespace jaxconv::cuda {
namespace {

bool is_tf32(const Planner& planner) { return planner.problem.type == DType::kFloat32; }

// One step of a warp, with `rows` fragments of A. Either the tensor cores or the banks limit it.
double step_cycles(const Planner& planner, const HaloTile& tile, double rows, double columns) {
  const double product =
      4096 / real(planner.element_bytes()) / planner.multiplies_per_cycle(Engine::kMma);
  // ldmatrix meets conflicts where its eight positions wrap around the end of a row.
  const int width = tile.positions[kRowAxis];
  const double load = width % 8 == 0 ? 4 : 4 + 24.0 / width;
  return std::max(rows * columns * product, rows * load + 2 * columns + 1);
}

void plan_products(HaloPlan& draft, const Bundles& bundles) {
  const HaloTile& tile = draft.plan.halo;
  draft.persist();
  draft.plan.scratch_bytes = draft.planner.problem.filters() * bundles.packed_bytes();
  draft.plan.slots = draft.plan.blocks / draft.kinds * bundles.geometry.phases;

  const int64_t products = tile.units * ceil_div(tile.size(), kWarpPositions);
  const double steps = bundles.steps.value;
  const double columns = bundles.fragments;
  const double step = 12 + 2.7 * columns + (is_tf32(draft.planner) ? 8 : 0);
  const double stalls = 10 + 12 * columns;
  const double epilogue = 330 + columns * (bundles.has_packs ? 50 : 300);
  draft.cost = {.instructions = real(products) * (steps * step + epilogue),
                .longest = real(ceil_div(products, tile.threads / kWarp)) *
                           (steps * (step + stalls) + epilogue),
                .pipe_cycles = real(products) * steps *
                               step_cycles(draft.planner, tile, kWarpPositions / 16.0, columns)};
}

void plan_bands(HaloPlan& draft, const Bundles& bundles, const BundleLayout& layout) {
  const Planner& planner = draft.planner;
  const HaloTile& tile = draft.plan.halo;
  const int64_t phases = bundles.geometry.phases;
  const int64_t steps = tile.size() / (is_tf32(planner) ? 8 : 16);
  const int64_t sharers = std::clamp<int64_t>(planner.partials_that_fit() / phases, 1,
                                              std::min<int64_t>(layout.teams.sharers, steps));
  draft.split(sharers, phases);

  const double rows = row_fragments(bundles.fragments);
  const double columns = bundles.fragments;
  const double step = 8 + rows * columns + (rows + columns / 2) * (is_tf32(planner) ? 11 : 2);
  const double stalls = 20 + 6 * rows * columns;
  const double warp_steps = real(steps * layout.teams.tasks.value);
  draft.cost = {.instructions = warp_steps * step,
                .longest = real(ceil_div(steps, sharers)) * (step + stalls),
                .pipe_cycles = warp_steps * step_cycles(planner, tile, rows, columns)};
  draft.cost.add_copies(layout.dy, planner.element_bytes());
}

std::optional<Candidate<Plan>> plan_bundle_tile(const Planner& planner, const Bundles& bundles,
                                                const HaloTile& tile) {
  const BundleLayout layout(planner.problem, bundles, tile);
  const int64_t kinds = planner.problem.replicas * layout.slabs.value * bundles.column_tiles.value *
                        (planner.is_wgrad() ? layout.teams.sets.value : 1);
  HaloPlan draft{planner,
                 layout.halo,
                 kinds,
                 {.kernel = Kernel::kMmaHalo, .halo = tile, .shared_bytes = layout.shared_bytes}};
  if (!draft.fits()) return std::nullopt;
  if (planner.problem.tail_sums > 0 && tile.threads / kWarp % tile.units != 0)
    return Candidate<Plan>{"mma", "its sums need each warp to keep to one bundle"};
  if (!planner.is_wgrad()) {
    plan_products(draft, bundles);
  } else if (tile.size() % 16 == 0) {
    plan_bands(draft, bundles, layout);
  } else {
    return Candidate<Plan>{"mma", "it needs whole steps"};
  }
  draft.cost.add_copies(layout.source, planner.element_bytes());
  return draft.finished("mma");
}

}  // namespace

Candidate<Plan> plan_mma_halo(const Planner& planner) {
  const Problem& problem = planner.problem;
  std::string_view refusal = planner.tensor_core_refusal();
  if (!refusal.empty() || problem.empty()) return {"mma", refusal};
  refusal = halo_refusal(problem);
  if (refusal.empty()) refusal = Bundles::refusal(problem);
  if (!refusal.empty()) return {"mma", refusal};

  const Bundles bundles(problem);
  if (problem.has_tail() && bundles.targets.value % kQuad != 0) return {"mma", kNeedsQuads};
  const int64_t phases = bundles.geometry.phases;
  if (planner.is_wgrad() ? phases > 1 && phases > planner.partials_that_fit()
                         : problem.filters() * bundles.packed_bytes() > planner.workspace) {
    return {"mma", "it needs a larger workspace"};
  }
  const int most_bundles = bundles.column_tiles.value > 1 ? 1 : 8;
  const TileSearch search{bundles.geometry, bundles.windows, 1,
                          extents_for(bundles.count.value, 1, most_bundles)};
  return search.cheapest(
      "mma", [&](const HaloTile& tile) { return plan_bundle_tile(planner, bundles, tile); });
}

}  // namespace jaxconv::cuda
