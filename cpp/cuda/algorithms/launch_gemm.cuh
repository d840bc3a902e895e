// Launches the implicit GEMM of any engine.
#pragma once

#include "cuda/algorithms/algorithms.h"
#include "cuda/kernels/gemm.cuh"
#include "cuda/kernels/tables.h"
#include "cuda/planning/gemm_shape.h"

namespace jaxconv::cuda {

inline GemmParams gemm_params(const Job& job) {
  const GemmShape shape(job.call.problem, kGemmTiles[job.plan.shape]);
  const Problem& problem = shape.problem;
  const int64_t element_bytes = bytes_of(problem.type);
  return {.a = job.call.a,
          .b = job.call.b,
          .results = Results(job.call),
          .geometry = shape.geometry,
          .tap_rows = Divisor(shape.tap_rows),
          .a_access = access_elements(shape.geometry.sources.value, element_bytes),
          .b_access = access_elements(problem.group_outputs, element_bytes),
          .split_depth =
              static_cast<int>(round_up(ceil_div(shape.depth, job.all_splits()), shape.step_depth)),
          .first_split = job.first_split(),
          .tiles = static_cast<int>(job.plan.tiles),
          .column_tiles = Divisor(shape.column_tiles),
          .groups = Divisor(problem.groups),
          .phases = Divisor(shape.geometry.phases),
          .row_tiles = Divisor(shape.row_tiles),
          .replicas = Divisor(problem.replicas)};
}

inline Launch gemm_launch(const Job& job) {
  const GemmTile& tile = kGemmTiles[job.plan.shape];
  return {job.plan.blocks, tile.threads(), tile.shared_bytes(), job.stream};
}

// Calls body.operator()<T, kTile, kPass>() for a job whose tile is one of kEngine's.
template <Engine kEngine, class Body>
void with_gemm_kernel(const Job& job, const Body& body) {
  const Problem& problem = job.call.problem;
  with_type_and_row<std::size(kGemmTiles)>(problem.type, job.plan.shape, [&]<class T, int kTile>() {
    if constexpr (kGemmTiles[kTile].engine == kEngine && kGemmTiles[kTile].takes(sizeof(T))) {
      switch (problem.pass) {
        case Pass::kFprop: return body.template operator()<T, kTile, Pass::kFprop>();
        case Pass::kDgrad: return body.template operator()<T, kTile, Pass::kDgrad>();
        case Pass::kWgrad: return body.template operator()<T, kTile, Pass::kWgrad>();
      }
    }
  });
}

template <template <class> class Arithmetic, class T, int kTile, Pass kPass>
__global__ void __launch_bounds__(Gemm<T, kTile, kPass>::kBlockThreads,
                                  Gemm<T, kTile, kPass>::kResidentBlocks)
    gemm(const __grid_constant__ GemmParams params) {
  using G = Gemm<T, kTile, kPass>;
  if constexpr (Arithmetic<G>::kSupported) {
    const GemmWork<T, kTile, kPass> work(params, block_index());
    multiply_tile<G, Arithmetic<G>>(work);
    constexpr int kPack = kResultPack<T, kPass>;
    if (params.geometry.targets.value % kPack == 0) return finish_tile<G, kPack>(work);
    finish_tile<G, 1>(work);
  }
}

template <template <class> class Arithmetic, Engine kEngine>
void launch_gemm(const Job& job) {
  if (job.tail) return launch_generated(job, gemm_launch(job), gemm_params(job));
  with_gemm_kernel<kEngine>(job, [&]<class T, int kTile, Pass kPass>() {
    launch(kGemmTiles[kTile].algorithm(), gemm<Arithmetic, T, kTile, kPass>, gemm_launch(job),
           gemm_params(job));
  });
}

}  // namespace jaxconv::cuda
