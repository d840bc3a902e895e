// A thread of the generated depthwise kernel takes a patch of neighbouring results, in a few
// channels. Its filter is known when it is compiled, so all of its loops are unrolled.
#pragma once

#include "cuda/planning/tail_plan.h"

namespace jaxconv::cuda {

inline constexpr int kPatchThreads = 128;

// Result j of a patch takes pixel u of its window with tap t, wherever
//
//   u * down == j * up + t * dilation + residue.
//
// The stride is fprop's `up` and dgrad's `down`, and dgrad reverses the taps.
struct PatchAxis {
  int taps;
  int dilation;
  int up;
  int down;
  int residue;
  int size;  // a multiple of `down`

  JAXCONV_SHARED constexpr int window() const { return last_pixel(size - 1) + 1; }
  JAXCONV_SHARED constexpr int last_pixel(int j) const {
    return (j * up + (taps - 1) * dilation + residue) / down;
  }
  // It is negative if the two do not meet.
  JAXCONV_SHARED constexpr int tap(int j, int u) const {
    const int distance = u * down - j * up - residue;
    const bool meets = distance >= 0 && distance % dilation == 0 && distance / dilation < taps;
    return meets ? distance / dilation : -1;
  }
  JAXCONV_SHARED constexpr bool reads(int u) const {
    bool is_met = false;
    for (int j = 0; j < size; ++j) is_met |= tap(j, u) >= 0;
    return is_met;
  }
};

// Where the patches lie along one axis.
struct PatchGrid {
  Divisor patches;
  int origin;  // of the first one's window
  int source;
  int target;
};

struct PatchLayout {
  // The problem must be depthwise, with nothing to do along its first axis.
  explicit PatchLayout(const Problem& problem);

  int width;  // channels per thread
  Slabs slabs;
  PatchAxis axes[2];
  PatchGrid grids[2];
  int patches;  // per replica
};

}  // namespace jaxconv::cuda
