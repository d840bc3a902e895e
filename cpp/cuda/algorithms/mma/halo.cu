#include "cuda/algorithms/mma/halo.cuh"

#include "cuda/algorithms/mma/launch_bundles.cuh"

namespace jaxconv::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads)
    pack_filter(const __grid_constant__ BundleParams params) {
  constexpr int kPerWord = sizeof(uint32_t) / sizeof(T);
  const Bundles& bundles = params.bundles;
  const int64_t index = int64_t{block_index()} * kThreads + thread_index();
  const int word = thread_index() % 4;
  const int lane = thread_index() / 4 % kWarpSize;
  int rest = static_cast<int>(index / (4 * kWarpSize));
  const int fragment = rest % (bundles.fragments / 2) * 2 + word / 2;
  rest /= bundles.fragments / 2;
  const int depth = (2 * bundles.steps.pop(rest) + word % 2) * kChunk<T> + lane % 4 * kPerWord;
  const int column = bundles.column_tiles.pop(rest) * 8 * bundles.fragments +
                     column_of(bundles.pack, lane / 8, 2 * fragment + lane / 4 % 2);
  const int bundle = bundles.count.pop(rest);
  if (rest >= params.filters) return;

  const T* w = static_cast<const T*>(params.other) + rest * bundles.geometry.filter_size;
  Pack<T, kPerWord> weights{};
  JAXCONV_UNROLL
  for (int i = 0; i < kPerWord; ++i) {
    const int from = weight_index(bundles, bundle, nth_term<T>(bundles, depth + i), column);
    if (from >= 0) weights.at[i] = w[from];
  }
  uint32_t bits[] = {reinterpret<uint32_t>(weights)};
  round_if_tf32<T>(bits);
  params.packed[index] = bits[0];
}

template <class T, int kFragments>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_halos(const __grid_constant__ BundleParams params) {
  multiply_tiles<T, kFragments, void>(params, nullptr);
}

}  // namespace

void mma_halo(const Job& job) {
  const BundleParams params = bundle_params(job);
  const int64_t words = params.filters * params.bundles.packed_bytes() / 4;
  with_bundle_kernel(job.call.problem, params.bundles, [&]<class T, int kFragments>() {
    launch("packing w", pack_filter<T>, {ceil_div(words, kThreads), kThreads, 0, job.stream},
           params);
    if (job.tail) return launch_generated(job, halo_launch(job), params);
    launch("mma", multiply_halos<T, kFragments>, halo_launch(job), params);
  });
}

}  // namespace jaxconv::cuda
