#pragma once

#include <ptx.cuh>

#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

template <class Acc>
inline constexpr int64_t kBlockSumBytes = int64_t{kThreads} * sizeof(Acc);

// Adds, in a fixed order, the values of the threads whose numbers agree modulo `width`, a power of
// two. Threads below `width` get the totals.
template <class Acc>
JAXCONV_DEVICE Acc block_sum(Acc value, int width) {
  const int thread = thread_index();
  for (int mask = kWarpSize / 2; mask >= width; mask /= 2) value += shuffle_xor(value, mask);

  Acc* sums = shared_memory<Acc>();
  sums[thread] = value;
  block_barrier();
  const int stride = width < kWarpSize ? kWarpSize : width;
  if (thread < width) {
    for (int other = thread + stride; other < kThreads; other += stride) value += sums[other];
  }
  block_barrier();  // the next call overwrites the sums
  return value;
}

}  // namespace jaxconv::cuda
