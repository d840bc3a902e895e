// Depthwise layers out of shared memory: wgrad, and the launches of all three passes.
#include "cuda/algorithms/depthwise/halo.cuh"

#include "cuda/algorithms/algorithms.h"
#include "cuda/kernels/tables.h"

namespace jaxconv::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    slide_taps(const __grid_constant__ DepthwiseParams params) {
  slide_over_tile<T, void>(params, nullptr);
}

// wgrad: a thread keeps its task's sums over all the tiles of a split.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    slide_products(const __grid_constant__ DepthwiseParams params) {
  const Geometry& geometry = params.geometry;
  const DepthwiseLayout& layout = params.layout;
  const Phase phase(geometry);
  const int pitch = layout.source.pixel.pitch;
  int split = block_index();
  const int first_channel = layout.slabs.pop(split) * pitch;
  const int set = layout.teams.sets.pop(split);
  const int64_t replica = params.replicas.pop(split);

  int sharer = thread_index();
  const int quad = layout.units.pop(sharer) * kQuad;
  int task = layout.teams.tasks.pop(sharer) + set * layout.teams.tasks.value;
  const bool works = sharer < params.sharers && task < layout.teams.all_tasks &&
                     first_channel + quad < geometry.target_channels;
  const int j1 = phase.taps(1).pop(task);
  const int j0 = phase.taps(0).pop(task);
  const int plane = layout.tap_planes.pop(task);
  const int skipped = task * kRun;  // taps of the plane
  const Divisor& planes = layout.source.planes;
  const int taps =
      lesser(planes.quotient(phase.taps(kRowAxis).value - 1 - plane) + 1 - skipped, kRun);

  const int own_offset = kept(plane * layout.source.plane_pitch + skipped * pitch + quad);

  T* const dy = shared_memory<T>() + layout.source.size();
  Quad sums[kRun] = {};
  JAXCONV_NO_UNROLL
  for (unsigned index = params.first_split + split;
       index < static_cast<unsigned>(layout.halo.tiles); index += params.all_splits) {
    const Tile tile(geometry, layout.halo, static_cast<int>(index));
    block_barrier();  // no thread still reads the last tile
    const Rows<T> rows(params, tile, phase, replica, first_channel);
    stage_quads(dy, layout.other,
                tile.target(static_cast<const T*>(params.other) + replica * geometry.target_size +
                                first_channel,
                            geometry.target_channels - first_channel));
    wait_until_staged();

    JAXCONV_NO_UNROLL
    for (int item = sharer; works && taps > 0 && item < layout.items; item += params.sharers) {
      const Position local = nth_run(layout, item);
      const T* run;
      if (!rows.find(local, j0, j1, run)) continue;
      const T* own = dy + layout.other.row_offset(local.sample, local.at[0], local.at[1]) +
                     local.at[kRowAxis] * pitch + quad;
      Quad gradients[kRun];
      JAXCONV_UNROLL
      for (int i = 0; i < kRun; ++i, own += pitch) gradients[i] = load_quad(own);
      slide<false>(run + own_offset, pitch, taps, [&](int t, const auto& window) {
        JAXCONV_UNROLL
        for (int i = 0; i < kRun; ++i) add_product(sums[t], window(i), gradients[i]);
      });
    }
  }
  if (!works) return;

  const int64_t partial = int64_t{split} * params.sharers + sharer;
  const int64_t first =
      (partial * params.replicas.value + replica) * geometry.filter_size + first_channel + quad;
  int64_t indices[kRun];
  JAXCONV_UNROLL
  for (int t = 0; t < kRun; ++t) {
    const int tap = phase.filter_tap({j0, j1, plane + (skipped + t) * planes.value});
    indices[t] = t < taps ? first + int64_t{tap} * geometry.filter_columns : -1;
  }
  GradientFinisher<T, kQuad>(params.results)(indices, sums);
}

}  // namespace

void depthwise_halo(const Job& job) {
  const Problem& problem = job.call.problem;
  const Geometry geometry(problem, TapOrder::kByOffset);
  const DepthwiseParams params{.source = job.call.a,
                               .other = job.call.b,
                               .results = Results(job.call),
                               .geometry = geometry,
                               .layout = DepthwiseLayout(problem, geometry, job.plan.halo),
                               .phases = Divisor(geometry.phases),
                               .replicas = Divisor(problem.replicas),
                               .sharers = static_cast<int>(job.plan.splits.sharers),
                               .first_split = job.first_split(),
                               .all_splits = job.all_splits()};
  if (job.tail) return launch_generated(job, halo_launch(job), params);
  with_short_float(problem.type, [&]<class T>() {
    launch("depthwise", problem.pass == Pass::kWgrad ? slide_products<T> : slide_taps<T>,
           halo_launch(job), params);
  });
}

}  // namespace jaxconv::cuda
