#pragma once

#include "cuda/planning/geometry.h"

namespace jaxconv::cuda {

// The source, as windows whose first pixels are at position * source_step + corner.
struct WindowBounds {
  explicit WindowBounds(const Geometry& geometry);

  int rank = kTunedRank;  // without the leading axes that have nothing to do
  int corner[kTunedRank];
};

}  // namespace jaxconv::cuda
