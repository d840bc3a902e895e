// What a tail asks of a plan. See kernels/tail.cuh.
#pragma once

#include "cuda/planning/geometry.h"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

inline constexpr int64_t kWorkspaceAlignment = 256;
inline constexpr std::string_view kNeedsQuads = "its tail needs groups of a multiple of 4 channels";

// Cuts the channels into even slabs of quads. A block takes one, and has a team for each `sharer`.
struct Slabs {
  static constexpr int kMostUnits = 16;  // which fill a line of the cache

  explicit Slabs(int64_t channels)
      : count(ceil_div(channels / kQuad, kMostUnits)),
        units(ceil_div(channels / kQuad, count.value)),
        sharers(kThreads / units.value) {}

  Divisor count;
  Divisor units;
  int sharers;
};

// Of the workspace, for one slot's partial sums.
inline int64_t slot_bytes(const Problem& problem) {
  return problem.replicas * problem.tail_sums * problem.result_channels() * 4;
}

// Of shared memory, for the totals of so many threads.
inline int64_t totals_bytes(const Problem& problem, int64_t threads) {
  return problem.tail_sums * threads * kQuad * 4;
}

}  // namespace jaxconv::cuda
