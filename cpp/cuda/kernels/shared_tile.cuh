// One stage of one GEMM operand in shared memory.
#pragma once

#include <ptx.cuh>

#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

// An operand keeps the orientation that it has in global memory: its rows run along the GEMM's
// depth (`kAlongDepth`) or along its `kExtent` results.
template <class T, int kExtent, bool kAlongDepth>
struct SharedTile {
  static constexpr bool kRowsAlongDepth = kAlongDepth;
  static constexpr int kDepth = kDepthBytes / sizeof(T);
  static constexpr int kRows = kAlongDepth ? kExtent : kDepth;
  static constexpr int kColumns = kAlongDepth ? kDepth : kExtent;
  static constexpr int kChunk = kAccessBytes / sizeof(T);
  static constexpr int kRowChunks = kColumns / kChunk;
  static constexpr int kSize = kRows * kColumns;
  static_assert(kRowChunks == 4 || kRowChunks % 8 == 0);

  // Chunks of 16 bytes are permuted within a row. One chunk of 8 rows then covers all the banks,
  // as ldmatrix needs, and so do two chunks of 4 rows, as loads of single elements need.
  JAXCONV_DEVICE static int index(int row, int column) {
    const int swizzle = kRowChunks == 4 ? (row >> 1 & 3) : (row & 3) << 1 | (row >> 2 & 1);
    return row * kColumns + (column ^ swizzle * kChunk);
  }

  JAXCONV_DEVICE static int index_of(int result, int depth) {
    return kAlongDepth ? index(result, depth) : index(depth, result);
  }

  // The index of a sum of two places whose coordinates share no bits. With a constant `shift`, all
  // but its swizzled bits become an immediate offset, so unrolled loops need few address registers.
  JAXCONV_DEVICE static int shifted(int own, int shift) {
    constexpr int kSwizzled = 8 * kChunk - 1;
    return (own ^ (shift & kSwizzled)) + (shift & ~kSwizzled);
  }

  const T* data;
};

}  // namespace jaxconv::cuda
