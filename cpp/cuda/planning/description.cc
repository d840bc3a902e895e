#include "cuda/planning/description.h"

#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {
namespace {

std::string describe(const HaloTile& tile) {
  std::string text = std::to_string(tile.samples);
  for (const int positions : tile.positions) text += "x" + std::to_string(positions);
  return text + " positions by " + std::to_string(tile.units);
}

}  // namespace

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
  if (plan.stores_boxes) text += ", stored by the copy engine";
  if (plan.shared_bytes > 0) text += ", " + to_string(plan.shared_bytes) + " shared bytes";
  if (plan.splits.partials() > 1) text += ", " + to_string(plan.splits.partials()) + " splits";
  if (plan.splits.rounds > 1) text += ", " + to_string(plan.splits.rounds) + " rounds";
  if (plan.substitution.empty()) return text;
  return "mma stands in, since " + std::string(plan.substitution) + ": " + text;
}

Facts facts(const Plan& plan) {
  return {{"blocks", plan.blocks},
          {"tiles", plan.tiles},
          {"shared_bytes", plan.shared_bytes},
          {"splits", plan.splits.partials()},
          {"rounds", plan.splits.rounds}};
}

}  // namespace jaxconv::cuda
