// Transposes matrices of float32, a square of 32 x 32 per block.
#pragma once

#include <ptx.cuh>

#include "cuda/algorithms/wgmma/tensor_map.h"
#include "cuda/planning/tiles.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {

struct TransposeParams {
  const float* from;
  float* to;
  int rows;
  int columns;
  Divisor column_squares;
  Divisor row_squares;
};

inline constexpr int kSquarePitch = kWarpSize + 1;  // so that a column is in all the banks

static __global__ void __launch_bounds__(kThreads)
    transpose_squares(const __grid_constant__ TransposeParams params) {
  constexpr int kWarps = kThreads / kWarpSize;
  int block = block_index();
  const int column = params.column_squares.pop(block) * kWarpSize;
  const int row = params.row_squares.pop(block) * kWarpSize;
  const int64_t first = int64_t{block} * params.rows * params.columns;
  const int lane = thread_index() % kWarpSize;
  auto* const square = shared_memory<float>();

  JAXCONV_UNROLL
  for (int n = 0; n < kWarpSize; n += kWarps) {
    const int i = n + thread_index() / kWarpSize;
    if (row + i < params.rows && column + lane < params.columns)
      square[i * kSquarePitch + lane] =
          params.from[first + (row + i) * params.columns + column + lane];
  }
  block_barrier();
  JAXCONV_UNROLL
  for (int n = 0; n < kWarpSize; n += kWarps) {
    const int i = n + thread_index() / kWarpSize;
    if (column + i < params.columns && row + lane < params.rows)
      params.to[first + (column + i) * params.rows + row + lane] = square[lane * kSquarePitch + i];
  }
}

inline Matrices transpose(const Matrices& from, void* to, Stream stream) {
  const TransposeParams params{static_cast<const float*>(from.data),
                               static_cast<float*>(to),
                               static_cast<int>(from.rows),
                               static_cast<int>(from.columns),
                               Divisor(ceil_div(from.columns, kWarpSize)),
                               Divisor(ceil_div(from.rows, kWarpSize))};
  const int64_t blocks = from.count * params.row_squares.value * params.column_squares.value;
  launch("transposing w", transpose_squares,
         {blocks, kThreads, sizeof(float) * kWarpSize * kSquarePitch, stream}, params);
  return {to, from.count, from.columns, from.rows};
}

}  // namespace jaxconv::cuda
