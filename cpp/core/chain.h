// Layers that follow each other, and whose results in between have no other use.
//
// They run band by band, so that those results stay in one thread's cache. A band is some rows of
// the last result, along the first spatial axis, or else some whole samples. The rows of an earlier
// stage that two bands need are computed twice.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/problem.h"
#include "core/program.h"

namespace jaxconv {

// An fprop, or a max pooling with the same windows. Arrays between stages have no memory.
struct Stage {
  Call call;
  bool pools = false;
  std::optional<Program> tail = {};  // it reduces no pixels
};

struct Chain {
  std::vector<Stage> stages;
  int axis;  // of the rows. Along it, the padding is zeros and no window holds only that.
  int64_t band_samples;
  int64_t band_rows;  // all of them, if a band has several samples
};

}  // namespace jaxconv
