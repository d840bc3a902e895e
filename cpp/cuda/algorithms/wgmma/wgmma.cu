#include "cuda/algorithms/wgmma/wgmma.cuh"

#include "cuda/algorithms/launch_gemm.cuh"
#include "cuda/algorithms/wgmma/tensor_map.h"
#include "cuda/algorithms/wgmma/transpose.cuh"

namespace jaxconv::cuda {
namespace {

template <class T, int kTile, Pass kPass>
__global__ void __launch_bounds__(Wgmma<T, kTile, kPass>::kBlockThreads, 1)
    warpgroup_gemm(const __grid_constant__ WgmmaParams params) {
  Wgmma<T, kTile, kPass>::template take_tiles<void>(params, nullptr);
}

bool only_rounds(const Epilogue& epilogue, DType type) {
  return epilogue.is_simple() && !epilogue.bias && epilogue.activation == Activation::kNone &&
         epilogue.type == type;
}

}  // namespace

void wgmma(const Job& job) {
  const GemmTile& tile = kGemmTiles[job.plan.shape];
  const GemmShape shape(job.call.problem, tile);
  const Problem& problem = shape.problem;
  Matrices b{job.call.b, problem.filters() * problem.taps(), problem.group_inputs,
             problem.outputs()};
  if (shape.is_wgrad()) {
    b = {job.call.b, problem.replicas, problem.output_pixels(), problem.outputs()};
  } else if (problem.pass == Pass::kFprop && problem.type == DType::kFloat32) {
    b = transpose(b, job.workspace, job.stream);
  }
  const Geometry& geometry = shape.geometry;
  const bool stores_boxes = job.plan.stores_boxes && only_rounds(job.call.epilogue, problem.type);
  WgmmaParams params{{}, {}, {}, stores_boxes, WindowBounds(geometry), gemm_params(job)};
  if (!job.stream.only_loads) {
    const bool is_along_depth = rows_of_b_along_depth(problem.pass, bytes_of(problem.type));
    params.a = windows_map(job.call.a, problem, geometry, shape.is_wgrad() ? kPanel : tile.rows);
    params.b = matrices_map(b, problem.type, is_along_depth ? tile.columns : kPanel);
    if (stores_boxes) {
      const Matrices result{job.call.epilogue.result, problem.replicas, geometry.positions,
                            geometry.target_channels};
      params.result = matrices_map(result, problem.type, kSlabRows);
    }
  }
  if (job.tail) return launch_generated(job, gemm_launch(job), params);
  with_gemm_kernel<Engine::kWgmma>(job, [&]<class T, int kTile, Pass kPass>() {
    if constexpr (sizeof(T) == 2 || kPass != Pass::kWgrad)
      launch("wgmma", warpgroup_gemm<T, kTile, kPass>, gemm_launch(job), params);
  });
}

}  // namespace jaxconv::cuda
