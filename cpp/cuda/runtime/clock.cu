#include <ptx.cuh>

#include "cuda/algorithms/algorithms.h"

namespace jaxconv::cuda {
namespace {

struct ClockParams {
  uint64_t* time;
  uint64_t delay;
};

__global__ void wait_and_stamp(const __grid_constant__ ClockParams params) {
  if (thread_index() != 0) return;
  const uint64_t start = clock_nanoseconds();
  uint64_t now = start;
  while (now - start < params.delay) now = clock_nanoseconds();
  *params.time = now;
}

}  // namespace

void read_clock(uint64_t* time, uint64_t delay, Stream stream) {
  launch("the clock", wait_and_stamp, {1, kWarpSize, 0, stream}, ClockParams{time, delay});
}

// Every file but wgmma's serves the same cards, and this kernel is the quickest to load.
int compiled_capability() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, wait_and_stamp), "loading the kernels");
  return attributes.ptxVersion;
}

}  // namespace jaxconv::cuda
