// What the depthwise kernels share. A thread takes a Unit of channels and a strip of neighbouring
// positions along a row. Its taps reuse loads in registers, and the rows above and below in L1.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/phase.cuh"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

template <class Element, int kIndex>
struct UnitOf {
  using T = Element;
  using Acc = Accumulator<T>;
  static constexpr bool kDiagonal = kUnits[kIndex].diagonal;
  static constexpr int kSources = kUnits[kIndex].sources;
  static constexpr int kTargets = kUnits[kIndex].targets;
  static constexpr int kWeightRows = kDiagonal ? 1 : kSources;
  using Sources = Pack<Acc, kSources>;
  using Targets = Pack<Acc, kTargets>;
  using Weights = Targets[kWeightRows];

  // The source that weight [row][target] multiplies.
  JAXCONV_DEVICE static constexpr int source_of(int row, int target) {
    return kDiagonal ? target : row;
  }
};

// Whether neighbouring taps of neighbouring positions meet the same pixels.
JAXCONV_DEVICE bool slides(const Slide& row) {
  return row.source_step == 1 && row.offset_step == 1;
}

// The source's first pixel in the row that a position's taps (j0, j1) read, or -1 in the padding.
JAXCONV_DEVICE int source_row(const Geometry& geometry, const Phase& phase,
                              const Position& position, int j0, int j1) {
  const Slide(&axes)[kTunedRank] = geometry.axes;
  const int plane = position.at[0] * axes[0].source_step + phase.offset(0, j0);
  const int row = position.at[1] * axes[1].source_step + phase.offset(1, j1);
  if (!within(plane, axes[0].source) || !within(row, axes[1].source)) return -1;
  return ((position.sample * axes[0].source + plane) * axes[1].source + row) * axes[2].source;
}

// Calls visit(position, tap, sources) for a strip and kTaps taps, from column `first` of a row.
// Several taps need a row that slides; each pixel is then loaded once.
template <class U, int kTaps, class Visit>
JAXCONV_DEVICE void for_each_pair(const Geometry& geometry, const typename U::T* row, int first,
                                  const Visit& visit) {
  const Slide& axis = geometry.axes[kRowAxis];
  JAXCONV_UNROLL
  for (int i = 0; i < kStrip + kTaps - 1; ++i) {
    const int column = first + i * (kTaps > 1 ? 1 : axis.source_step);
    const auto sources = load_pack<U::kSources>(nth_line(row, column, geometry.source_channels),
                                                within(column, axis.source));
    JAXCONV_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      if (i - tap >= 0 && i - tap < kStrip) visit(i - tap, tap, sources);
    }
  }
}

// Units that neighbouring threads take: enough for whole cache lines, and few enough that a block
// also spans several rows.
inline int64_t neighbouring_units(int64_t units) {
  for (int64_t count = 16; count >= 4; --count) {
    if (units % count == 0) return count;
  }
  return units;
}

}  // namespace jaxconv::cuda
