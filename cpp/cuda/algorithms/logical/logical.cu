#include <algorithm>
#include <ptx.cuh>

#include "cuda/algorithms/algorithms.h"
#include "cuda/planning/tiles.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ Logical job) {
  const int64_t threads = int64_t{block_count()} * kThreads;
  for (int64_t i = int64_t{block_index()} * kThreads + thread_index(); i < job.size; i += threads) {
    const auto [a, b] = job.sources(i);
    job.result[i] = job.function(*a, *b);
  }
}

}  // namespace

void logical(const Logical& job, Stream stream) {
  constexpr int64_t kMaxBlocks = 4096;  // beyond them, blocks loop
  if (job.size == 0) return;
  launch("the boolean kernel", combine,
         {std::min(ceil_div(job.size, kThreads), kMaxBlocks), kThreads, 0, stream}, job);
}

}  // namespace jaxconv::cuda
