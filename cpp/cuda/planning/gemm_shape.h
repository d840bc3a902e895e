// The extents of the implicit GEMM, on which the planner and the launchers must agree.
#pragma once

#include "cuda/planning/geometry.h"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

struct GemmShape {
  GemmShape(const Problem& original, const GemmTile& tile)
      : problem(with_merged_pixels(original)),
        geometry(problem, TapOrder::kAsStored),
        step_depth(kDepthBytes / bytes_of(problem.type)),
        tap_rows(round_up(geometry.sources.value, tile.engine == Engine::kWgmma ? step_depth : 1)),
        depth(is_wgrad() ? geometry.positions : geometry.taps * tap_rows),
        row_tiles(ceil_div(is_wgrad() ? geometry.taps * tap_rows : geometry.positions, tile.rows)),
        column_tiles(ceil_div(geometry.targets.value, tile.columns)) {}

  bool is_wgrad() const { return problem.pass == Pass::kWgrad; }
  int64_t tiles() const {
    return row_tiles * column_tiles * problem.groups * geometry.phases * problem.replicas;
  }

  Problem problem;
  Geometry geometry;
  int64_t step_depth;
  int64_t tap_rows;  // a tap's source channels, which wgmma's copies pad to whole steps
  int64_t depth;     // of all phases together
  int64_t row_tiles;
  int64_t column_tiles;
};

}  // namespace jaxconv::cuda
