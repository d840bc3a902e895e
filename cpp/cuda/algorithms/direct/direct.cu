// The direct kernels, for any rank and type. Neighbouring threads take neighbouring channels.
#include <ptx.cuh>

#include "core/direct_sum.h"
#include "cuda/algorithms/algorithms.h"
#include "cuda/kernels/block_sum.cuh"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {
namespace {

struct DirectParams {
  Call call;
  int64_t elements;  // of the result, over all replicas
  int width;         // elements per block
  int64_t splits;
};

// fprop and dgrad: a thread per element.
template <class T, int kRank>
__global__ void __launch_bounds__(kThreads, 2)
    sum_windows(const __grid_constant__ DirectParams params) {
  const int64_t threads = int64_t{block_count()} * kThreads;
  const int64_t first = int64_t{block_index()} * kThreads + thread_index();
  for (int64_t index = first; index < params.elements; index += threads) {
    finish_element<T>(params.call, index, window_sum<T, kRank>(params.call, index));
  }
}

// wgrad: a block takes a few elements and one split of the pixels, which its threads share out.
template <class T, int kRank>
__global__ void __launch_bounds__(kThreads, 2)
    sum_pixels(const __grid_constant__ DirectParams params) {
  const int width = params.width;
  const int sharers = kThreads / width;
  const int64_t pixels = params.call.problem.output_pixels();
  const int64_t share = ceil_div(pixels, params.splits * sharers);
  const int64_t tiles = ceil_div(params.elements, width);

  for (int64_t item = block_index(); item < tiles * params.splits; item += block_count()) {
    const int64_t split = item / tiles;
    const int64_t index = item % tiles * width + thread_index() % width;
    const int64_t begin = (split * sharers + thread_index() / width) * share;
    const int64_t end = begin + share < pixels ? begin + share : pixels;
    const bool exists = index < params.elements;
    const auto sum =
        block_sum(exists ? pixel_sum<T, kRank>(params.call, index, begin, end) : 0, width);
    if (exists && thread_index() < width) {
      finish_element<T>(params.call, split * params.elements + index, sum);
    }
  }
}

}  // namespace

void direct(const Job& job) {
  const Plan& plan = job.plan;
  const Problem& problem = job.call.problem;
  const DirectParams params{job.call, problem.replicas * problem.result_size(), plan.shape,
                            plan.splits.count};
  with_type_and_rank(problem, [&]<class T, int kRank>() {
    if (problem.pass == Pass::kWgrad) {
      return launch("direct wgrad", sum_pixels<T, kRank>,
                    {plan.blocks, kThreads, kBlockSumBytes<Accumulator<T>>, job.stream}, params);
    }
    launch("direct fprop or dgrad", sum_windows<T, kRank>, {plan.blocks, kThreads, 0, job.stream},
           params);
  });
}

}  // namespace jaxconv::cuda
