// One stage of one operand of wgmma: rows of 128 bytes in the hardware's 128-byte swizzle.
//
// If the rows run along the results, the tile is cut into panels of 64 results. Addresses are
// swizzled by their own bits, so a tile must start at a multiple of kSwizzleBytes.
#pragma once

#include <cstdint>

#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

// It counts in 16-bit values. A float32 is two of them, and its rows run along the depth.
template <int kExtent, bool kAlongDepth>
struct HopperTile {
  static constexpr bool kRowsAlongDepth = kAlongDepth;
  static constexpr int kDepth = kDepthBytes / 2;
  static constexpr int kChunk = kAccessBytes / 2;
  static constexpr int kSize = kExtent * kDepth;
  static constexpr int kPanelSize = kDepth * kDepth;
  static_assert(kExtent % kDepth == 0);

  JAXCONV_SHARED static constexpr int index(int row, int column) {
    return column / kDepth * kPanelSize + row * kDepth + (column % kDepth ^ row % 8 * kChunk);
  }

  // Describes the part that starts at `result`, a multiple of 64, and `depth`, a multiple of 16.
  // `address` is the tile's, in shared memory.
  JAXCONV_SHARED static constexpr uint64_t descriptor(uint32_t address, int result, int depth) {
    constexpr uint32_t kLeadingOffset =
        kAlongDepth ? kAccessBytes : 2 * kPanelSize;   // unused, or to the next panel
    constexpr uint64_t kStrideOffset = kSwizzleBytes;  // to the next 8 rows
    constexpr uint64_t kSwizzle128 = 1;
    // The part is added last, so that unrolled loops work out the rest once.
    const uint32_t origin = (address & 0x3ffffU) >> 4U | kLeadingOffset >> 4U << 16U;
    const uint32_t part = (kAlongDepth ? index(result, depth) : index(depth, result)) / kChunk;
    return (origin + part) | kStrideOffset >> 4U << 32U | kSwizzle128 << 62U;
  }
};

}  // namespace jaxconv::cuda
