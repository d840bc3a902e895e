// The shapes that kernels are compiled for. The planner and the launchers read the same tables.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace jaxconv::cuda {

inline constexpr int kAccessBytes = 16;  // the widest load or store
inline constexpr int kDepthBytes = 128;  // of one row of a GEMM stage: all 32 banks

// The most elements, up to kAccessBytes, that stay aligned in rows of `channels`.
constexpr int access_elements(int64_t channels, int64_t element_bytes) {
  return static_cast<int>(lesser(channels & -channels, kAccessBytes / element_bytes));
}

// wgmma's block: a warpgroup that starts the copies, and two that multiply. Its shared memory has
// stages that start on a whole swizzle, a slab of sums per multiplying warp, and the barriers.
inline constexpr int kConsumerWarps = 8;
inline constexpr int kSwizzleBytes = 8 * kDepthBytes;
inline constexpr int kSlabRows = 16;
inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabsBytes = kConsumerWarps * kSlabRows * kSlabColumns * 4;
inline constexpr int kBarriersBytes = 256;
inline constexpr int kPanel = 64;  // rows of one instruction, and 16-bit values of one swizzled row

enum class Engine : uint8_t { kFma, kMma, kWgmma };

// A block of the implicit GEMM.
struct GemmTile {
  Engine engine;
  int rows;
  int columns;
  int warp_rows;  // warps along the rows; with only 4, wgmma's warpgroups take turns at whole tiles
  int warp_columns;
  int stages;
  int least_element_bytes;
  int most_element_bytes;

  constexpr int threads() const {
    return 32 * (engine == Engine::kWgmma ? 4 + kConsumerWarps : warp_rows * warp_columns);
  }
  constexpr int stage_bytes() const { return (rows + columns) * kDepthBytes; }
  constexpr int shared_bytes() const {
    return stages * stage_bytes() +
           (engine == Engine::kWgmma ? kSwizzleBytes + kSlabsBytes + kBarriersBytes : 0);
  }
  constexpr const char* algorithm() const {
    if (engine == Engine::kFma) return "implicit_gemm";
    return engine == Engine::kMma ? "mma" : "wgmma";
  }
  // Each team of threads that has rows of its own leaves a tail's sums in a slot.
  constexpr int teams() const { return warp_rows == kConsumerWarps ? 2 : 1; }
  constexpr bool takes(int64_t element_bytes) const {
    return least_element_bytes <= element_bytes && element_bytes <= most_element_bytes;
  }
};

// clang-format off
inline constexpr GemmTile kGemmTiles[] = {
    // engine, rows, columns, warps, stages, element bytes
    {Engine::kFma,   128, 128, 2, 4, 2, 4, 4},
    {Engine::kFma,    64,  64, 2, 2, 2, 1, 8},
    {Engine::kMma,   128, 128, 2, 2, 3, 2, 4},
    {Engine::kMma,   128,  64, 2, 2, 3, 2, 4},
    {Engine::kMma,   128,  32, 4, 1, 3, 2, 4},
    {Engine::kMma,    64,  64, 2, 2, 3, 2, 8},
    {Engine::kWgmma, 128, 256, 8, 1, 4, 2, 4},
    {Engine::kWgmma, 256, 128, 8, 1, 4, 2, 4},
    {Engine::kWgmma, 128, 128, 4, 1, 6, 2, 4},
    {Engine::kWgmma, 256,  64, 4, 1, 4, 2, 4},
    {Engine::kWgmma,  64,  64, 4, 1, 8, 2, 4},
};
// clang-format on

// The channels of one thread of the depthwise kernels: `targets` of them, fed by `sources` at a
// time. In a diagonal unit each target has a source of its own; otherwise all are in one group.
struct Unit {
  bool diagonal;
  int sources;
  int targets;

  constexpr bool takes(int64_t element_bytes) const {
    return element_bytes > 1 && greater(sources, targets) * element_bytes <= kAccessBytes;
  }
};

// The best first.
inline constexpr Unit kUnits[] = {{true, 8, 8},  {true, 4, 4},  {true, 2, 2},  {false, 4, 4},
                                  {false, 1, 4}, {false, 4, 1}, {false, 2, 2}, {false, 1, 1}};

inline constexpr int kThreads = 256;    // per block, unless a kernel says otherwise
inline constexpr int kStrip = 4;        // depthwise: positions along a row per thread
inline constexpr int kSlidingTaps = 3;  // depthwise: taps that share the loads of a strip

inline constexpr int kPoolRows = 8;     // max pooling's gradient: positions per thread
inline constexpr int kProgramRows = 4;  // a tail by itself: pixels that a thread has in flight

// depthwise: a pixel of less than a sector, whose row must supply a warp's neighbouring loads.
constexpr bool is_narrow_pixel(int64_t channels, int64_t element_bytes) {
  return channels * element_bytes < 32;
}

// The halo kernels.
inline constexpr int kQuad = 4;            // depthwise, and tails: channels per thread
inline constexpr int kRun = 8;             // depthwise: positions along a row per thread
inline constexpr int kWarpPositions = 32;  // mma: positions that a warp multiplies at a time

// mma: the fragments of 16 filter rows that a warp of wgrad sums, beside those of 8 columns.
JAXCONV_SHARED constexpr int row_fragments(int column_fragments) {
  return column_fragments == 8 ? 2 : 5;
}

}  // namespace jaxconv::cuda
