// The planner's search for a halo kernel's tile: it tries those that fit shared memory, and keeps
// the cheapest. Counts of instructions, here and in the kernels' costs, are read off sm_90's code.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "cuda/planning/halo.h"
#include "cuda/planning/planner.h"

namespace jaxconv::cuda {

inline constexpr int kWarp = 32;

// What one tile costs.
struct TileCost {
  double instructions = 0;  // of all its warps
  double longest = 0;       // instructions of the warp that has the most
  double pipe_cycles = 0;   // of the banks or the tensor cores, whichever is busier
  double bytes = 0;         // that it copies
  double round_trips = 1;   // to memory, one after another

  void add_copies(const Staging& staging, int64_t element_bytes);
};

// A plan in the making. `kinds` counts the blocks that take the same tile, for other channels.
struct HaloPlan {
  const Planner& planner;
  const Halo& halo;
  int64_t kinds;
  Plan plan;
  TileCost cost = {};

  bool fits() const { return plan.shared_bytes <= planner.device.shared_bytes; }

  // Makes the blocks stay, each for every so-manyth tile. In wgrad, `sharers` share out a tile's
  // positions, and each leaves `phases` partial sums.
  void persist();
  void split(int64_t sharers, int64_t phases);

  Candidate<Plan> finished(std::string_view algorithm) const;

 private:
  int64_t resident() const;
  int64_t splits_to_fill() const;
};

// Extents up to about `most` that cut `count` evenly, and powers of two, all of them multiples.
std::set<int> extents_for(int64_t count, int multiple, int most);

// Why no halo kernel can run this, beyond the limits of all tuned kernels; empty if one can.
std::string_view halo_refusal(const Problem& problem);

struct TileSearch {
  const Geometry& geometry;
  const Window (&windows)[kTunedRank];
  int row_multiple;
  std::set<int> units;

  // `plan_tile` gives nothing for a tile that does not fit, and a refusal for one that it passes
  // over.
  using PlanTile = std::function<std::optional<Candidate<Plan>>(const HaloTile&)>;
  Candidate<Plan> cheapest(std::string_view algorithm, const PlanTile& plan_tile) const;
};

}  // namespace jaxconv::cuda
