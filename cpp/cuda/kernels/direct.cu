// The direct kernels. Neighbouring threads take neighbouring channels of the result.
#include <ptx.cuh>

#include "cuda/kernels/kernels.h"
#include "cuda/launch.h"
#include "direct_sum.h"

namespace jaxconv::cuda {
namespace {

constexpr int kWarps = kDirectThreads / kWarpSize;

struct Params {
  Call call;
  int64_t elements;  // of the result, over all replicas
  int block_elements;
  int64_t splits;
  void* partials;  // [split][element]
};

template <class Visit>
__device__ __forceinline__ void for_own_elements(const Params& params, const Visit& visit) {
  const int64_t threads = int64_t{block_count()} * kDirectThreads;
  const int64_t first = int64_t{block_index()} * kDirectThreads + thread_index();
  for (int64_t index = first; index < params.elements; index += threads) visit(index);
}

// fprop and dgrad: a thread per element.
template <class T, int kRank>
__global__ void __launch_bounds__(kDirectThreads)
    sum_windows(const __grid_constant__ Params params) {
  for_own_elements(params, [&](int64_t index) {
    finish_element<T>(params.call, index, window_sum<T, kRank>(params.call, index));
  });
}

// Adds, in a fixed order, the values of the threads whose numbers agree modulo `width`, a power of
// two up to a warp. Threads below `width` get the totals.
template <class Acc>
__device__ __forceinline__ Acc sum_over_block(Acc value, int width) {
  const int thread = thread_index();
  for (int mask = kWarpSize / 2; mask >= width; mask /= 2) value += shuffle_xor(value, mask);

  Acc* warp_sums = shared_memory<Acc>();
  if (thread % kWarpSize < width)
    warp_sums[thread / kWarpSize * width + thread % kWarpSize] = value;
  block_barrier();
  if (thread < width) {
    for (int warp = 1; warp < kWarps; ++warp) value += warp_sums[warp * width + thread];
  }
  block_barrier();  // the next call overwrites the sums
  return value;
}

// wgrad: a block takes a few elements and one split of the pixels, which its threads share out.
template <class T, int kRank>
__global__ void __launch_bounds__(kDirectThreads)
    sum_pixels(const __grid_constant__ Params params) {
  using Acc = Accumulator<T>;
  const int width = params.block_elements;
  const int sharers = kDirectThreads / width;
  const int64_t pixels = params.call.problem.output_pixels();
  const int64_t share = ceil_div(pixels, params.splits * sharers);
  const int64_t tiles = ceil_div(params.elements, width);

  for (int64_t item = block_index(); item < tiles * params.splits; item += block_count()) {
    const int64_t split = item / tiles;
    const int64_t index = item % tiles * width + thread_index() % width;
    const int64_t begin = (split * sharers + thread_index() / width) * share;
    const int64_t end = begin + share < pixels ? begin + share : pixels;
    const bool exists = index < params.elements;
    const Acc sum =
        sum_over_block(exists ? pixel_sum<T, kRank>(params.call, index, begin, end) : 0, width);
    if (!exists || thread_index() >= width) continue;
    if (params.splits == 1) {
      finish_element<T>(params.call, index, sum);
    } else {
      static_cast<Acc*>(params.partials)[split * params.elements + index] = sum;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kDirectThreads)
    add_splits(const __grid_constant__ Params params) {
  const auto* partials = static_cast<const Accumulator<T>*>(params.partials);
  for_own_elements(params, [&](int64_t index) {
    Accumulator<T> sum = 0;
    for (int64_t split = 0; split < params.splits; ++split) {
      sum += partials[split * params.elements + index];
    }
    finish_element<T>(params.call, index, sum);
  });
}

}  // namespace

void direct(const Call& call, const Plan& plan, void* workspace, cudaStream_t stream) {
  const Problem& problem = call.problem;
  const Params params{call, problem.replicas * problem.result_size(), plan.block_elements,
                      plan.splits, workspace};
  with_type_and_rank(problem, [&]<class T, int kRank>() {
    if (problem.pass != Pass::kWgrad) {
      return launch("direct fprop or dgrad", sum_windows<T, kRank>,
                    {plan.blocks, kDirectThreads, 0, stream}, params);
    }
    const int64_t shared_bytes = int64_t{sizeof(Accumulator<T>)} * kWarps * plan.block_elements;
    launch("direct wgrad", sum_pixels<T, kRank>,
           {plan.blocks, kDirectThreads, shared_bytes, stream}, params);
    if (plan.splits == 1) return;
    launch("adding wgrad's splits", add_splits<T>,
           {ceil_div(params.elements, kDirectThreads), kDirectThreads, 0, stream}, params);
  });
}

}  // namespace jaxconv::cuda
