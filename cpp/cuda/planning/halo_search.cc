#include "cuda/planning/halo_search.h"

#include <algorithm>
#include <cmath>

namespace jaxconv::cuda {
namespace {

constexpr int kResidentThreads = 2 * kThreads;  // for the registers that they have
constexpr int kMaxTilePositions = 2048;

// Calls visit(tile), which says whether it fits: if not, longer rows will not either. A tile has
// several samples only if they are whole.
template <class Visit>
void for_each_tile(const TileSearch& search, int units, int threads, const Visit& visit) {
  const Geometry& geometry = search.geometry;
  std::set<int> extents[kTunedRank];
  int whole[kTunedRank];
  double lattices = geometry.batch;
  for (int i = 0; i < kTunedRank; ++i) {
    const HaloAxis axis(geometry.axes[i], search.windows[i], 1);
    whole[i] = axis.tiles.value;
    lattices *= axis.classes.value;
    extents[i] =
        extents_for(whole[i], i == kRowAxis ? search.row_multiple : 1, kMaxTilePositions / 2);
  }
  extents[kRowAxis].insert(16);  // one step of mma's wgrad, however few the positions are

  for (const int depth : extents[0]) {
    for (const int rows : extents[1]) {
      for (const int row : extents[kRowAxis]) {
        const double tiles = lattices * real(ceil_div(whole[0], depth) * ceil_div(whole[1], rows) *
                                             ceil_div(whole[2], row));
        if (tiles > kMaxExtent) continue;
        HaloTile tile{1, {depth, rows, row}, units, threads};
        if (int64_t{depth} * rows * row > kMaxTilePositions || !visit(tile)) break;
        if (tiles > lattices) continue;
        do {
          tile.samples *= 2;
        } while (tile.samples <= geometry.batch && tile.size() <= kMaxTilePositions && visit(tile));
      }
    }
  }
}

}  // namespace

void TileCost::add_copies(const Staging& staging, int64_t element_bytes) {
  const bool along = staging.is_one_row;
  const double columns = along ? 1 : real(ceil_div(staging.row_copies.value, staging.threads));
  const double copies = real(ceil_div(staging.extents[along ? kRowAxis : 1], staging.lanes) *
                             staging.extents[0] * staging.samples);
  const double copy = (staging.pixel.gathers ? 56 : 19) + (along ? 12 : 0);
  const double own = 50 + columns * (80 + copies * copy);
  const double threads =
      std::min<double>(staging.threads, real(staging.row_copies.value) * staging.lanes);
  instructions += own * std::ceil(threads / kWarp);
  longest += own;

  // Memory moves whole sectors of 32 bytes, and pairs of them best.
  const double pixel_bytes = real(staging.pixel.elements * element_bytes);
  const double pixels = real(staging.copies()) / staging.pixel_copies.value;
  bytes += pixels * (staging.pixel.gathers ? pixel_bytes : pixel_bytes + 24);
  if (staging.pixel.gathers) round_trips += columns * copies / 2;
}

int64_t HaloPlan::resident() const {
  return planner.resident_blocks(plan.shared_bytes, kResidentThreads / plan.halo.threads);
}

int64_t HaloPlan::splits_to_fill() const {
  return std::clamp<int64_t>(planner.blocks_to_fill(resident()) / kinds, 1, halo.tiles);
}

void HaloPlan::persist() { plan.blocks = kinds * splits_to_fill(); }

void HaloPlan::split(int64_t sharers, int64_t phases) {
  const int64_t terms = ceil_div(int64_t{halo.tiles} * halo.size, sharers);
  planner.split(plan, splits_to_fill(), sharers * phases, terms);
  plan.blocks = kinds * plan.splits.count;
}

// While one block of a multiprocessor waits for its copies, the others compute.
Candidate<Plan> HaloPlan::finished(std::string_view algorithm) const {
  constexpr double kInstructionsPerCycle = 3.2;
  constexpr double kCyclesPerInstruction = 2.5;  // of one warp alone
  const double copying = cost.bytes / kL2BytesPerCycle;
  const double busy =
      std::max({cost.instructions / kInstructionsPerCycle, cost.pipe_cycles, copying});
  const double alone =
      cost.round_trips * kMemoryLatency + copying + cost.longest * kCyclesPerInstruction;
  const int64_t together = std::min(plan.blocks, planner.blocks_to_fill(resident()));
  const double sharing = real(ceil_div(together, planner.device.multiprocessors));
  const double waves = real(ceil_div(kinds * halo.tiles, together));
  return planner.finished(algorithm, plan, waves * std::hypot(sharing * busy, alone));
}

std::set<int> extents_for(int64_t count, int multiple, int most) {
  std::set<int> extents;
  for (int64_t size = 1; size <= most; size *= 2) {
    for (const int64_t limit : {size, size * 3 / 2}) {
      const int64_t even = ceil_div(count, ceil_div(count, limit));
      extents.insert(static_cast<int>(round_up(even, multiple)));
    }
    if (size % multiple == 0 && size < 2 * count) extents.insert(static_cast<int>(size));
  }
  return extents;
}

std::string_view halo_refusal(const Problem& problem) {
  // A tile may overhang its lattice by several steps, and its coordinates must not overflow.
  const bool is_sparse =
      std::ranges::any_of(problem.axes, [](const Axis& axis) { return axis.dilation > 1 << 16; });
  return is_sparse ? "it needs dilations of at most 65,536" : "";
}

Candidate<Plan> TileSearch::cheapest(std::string_view algorithm, const PlanTile& plan_tile) const {
  Candidate<Plan> best{algorithm, "it needs windows that fit shared memory"};
  const auto consider = [&](const HaloTile& tile) {
    const std::optional<Candidate<Plan>> candidate = plan_tile(tile);
    if (candidate && is_better(*candidate, best)) best = *candidate;
    return candidate.has_value();
  };
  for (const int threads : {kThreads / 2, kThreads}) {
    for (const int count : units) for_each_tile(*this, count, threads, consider);
  }
  return best;
}

}  // namespace jaxconv::cuda
