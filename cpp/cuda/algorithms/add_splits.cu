#include <ptx.cuh>

#include "core/scalar.h"
#include "cuda/algorithms/algorithms.h"
#include "cuda/kernels/block_sum.cuh"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {
namespace {

constexpr int kLoadsInFlight = 8;

struct SplitParams {
  Call call;
  const void* partials;
  int64_t elements;
  int splits;
  int width;
};

template <class T>
__global__ void __launch_bounds__(kThreads) sum_splits(const __grid_constant__ SplitParams params) {
  const auto* partials = static_cast<const Accumulator<T>*>(params.partials);
  const int64_t index = int64_t{block_index()} * params.width + thread_index() % params.width;
  const bool exists = index < params.elements;
  const int sharers = kThreads / params.width;
  Accumulator<T> sum = 0;
  for (int first = thread_index() / params.width; exists && first < params.splits;
       first += kLoadsInFlight * sharers) {
    Accumulator<T> terms[kLoadsInFlight];
    JAXCONV_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int split = first + i * sharers;
      terms[i] = split < params.splits ? partials[split * params.elements + index] : 0;
    }
    JAXCONV_UNROLL
    for (const Accumulator<T> term : terms) sum += term;
  }
  sum = block_sum(sum, params.width);
  if (exists && thread_index() < params.width) finish_element<T>(params.call, index, sum);
}

void add(const SplitParams& params, DType type, Stream stream) {
  with_operand_type(type, [&]<class T>(T) {
    launch(
        "adding partial sums", sum_splits<T>,
        {ceil_div(params.elements, params.width), kThreads, kBlockSumBytes<Accumulator<T>>, stream},
        params);
  });
}

}  // namespace

void add_splits(const Job& job) {
  const Call& call = job.call;
  const Splits& splits = job.plan.splits;
  add({call, job.workspace, call.problem.replicas * call.problem.w_size(),
       static_cast<int>(splits.partials()), splits.adder_width},
      call.problem.type, job.stream);
}

void add_slots(const Job& job, const Device& device) {
  const int64_t elements = slot_bytes(job.call.problem) / 4;
  add({{job.call.problem, nullptr, nullptr, {.result = job.tail->sums}},
       job.tail_partials(),
       elements,
       static_cast<int>(job.plan.slots),
       adder_width(elements, job.plan.slots, device)},
      DType::kFloat32, job.stream);
}

}  // namespace jaxconv::cuda
