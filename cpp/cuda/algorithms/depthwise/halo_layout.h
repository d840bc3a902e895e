// A block of the depthwise halo kernels. A thread takes a quad of channels and a run of positions
// along a row, and slides the row's taps past them.
#pragma once

#include <string_view>

#include "cuda/planning/halo.h"

namespace jaxconv::cuda {

struct DepthwiseLayout {
  // The geometry's taps must be in the order of their offsets.
  DepthwiseLayout(const Problem& problem, const Geometry& geometry, const HaloTile& tile);

  static std::string_view refusal(const Problem& problem);
  static Window window(const Slide& axis);  // of the phase with the most taps

  Halo halo;
  Staging source;  // without the rows that are padding
  Staging other;   // w, as one row with a pixel per tap; in wgrad, dy
  Divisor units;
  Divisor slabs;  // of `units` quads
  Divisor runs;   // per row of a tile
  int items;      // runs per tile

  // A task of wgrad is a quad, a row of the filter, and up to kRun of its taps from one plane.
  Divisor tap_planes;
  Divisor tap_runs;
  Teams teams;

  int64_t totals_start;  // in bytes, for a tail's sums
  int64_t shared_bytes;
};

}  // namespace jaxconv::cuda
