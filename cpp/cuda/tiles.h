// The shapes that kernels are compiled for. The planner and the launchers read the same tables.
#pragma once

#include <algorithm>
#include <cstdint>

#include "problem.h"

namespace jaxconv::cuda {

inline constexpr int kAccessBytes = 16;  // the widest load or store
inline constexpr int kDepthBytes = 128;  // of one row of a GEMM stage: all 32 banks

// The most elements, up to kAccessBytes, that stay aligned in rows of `channels`.
constexpr int access_elements(int64_t channels, int64_t element_bytes) {
  return static_cast<int>(std::min(channels & -channels, kAccessBytes / element_bytes));
}

// A block of the implicit GEMM.
struct GemmTile {
  bool tensor_cores;
  int rows;
  int columns;
  int warp_rows;  // warps along the rows
  int warp_columns;
  int stages;
  int least_element_bytes;
  int most_element_bytes;

  constexpr int threads() const { return 32 * warp_rows * warp_columns; }
  constexpr int stage_bytes() const { return (rows + columns) * kDepthBytes; }
  constexpr int shared_bytes() const { return stages * stage_bytes(); }
  constexpr bool takes(int64_t element_bytes) const {
    return least_element_bytes <= element_bytes && element_bytes <= most_element_bytes;
  }
};

// clang-format off
inline constexpr GemmTile kGemmTiles[] = {
    // tensor cores, rows, columns, warps, stages, element bytes
    {false, 128, 128, 2, 4, 2, 4, 4},
    {false,  64,  64, 2, 2, 2, 1, 8},
    { true, 128, 128, 2, 2, 3, 2, 4},
    { true, 128,  64, 2, 2, 3, 2, 4},
    { true, 128,  32, 4, 1, 3, 2, 4},
    { true,  64,  64, 2, 2, 3, 2, 8},
};
// clang-format on

// The channels of one thread of the depthwise kernels: `targets` of them, fed by `sources` at a
// time. In a diagonal unit each target has a source of its own; otherwise all are in one group.
struct Unit {
  bool diagonal;
  int sources;
  int targets;

  constexpr bool takes(int64_t element_bytes) const {
    return element_bytes > 1 && std::max(sources, targets) * element_bytes <= kAccessBytes;
  }
};

// The best first.
inline constexpr Unit kUnits[] = {{true, 8, 8},  {true, 4, 4},  {true, 2, 2},  {false, 4, 4},
                                  {false, 1, 4}, {false, 4, 1}, {false, 2, 2}, {false, 1, 1}};

inline constexpr int kThreads = 256;    // per block, in every kernel but the GEMM
inline constexpr int kStrip = 4;        // depthwise: positions along a row per thread
inline constexpr int kSlidingTaps = 3;  // depthwise: taps that share the loads of a strip

}  // namespace jaxconv::cuda
