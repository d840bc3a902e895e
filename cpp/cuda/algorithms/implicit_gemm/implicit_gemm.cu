#include "cuda/algorithms/implicit_gemm/fma_cores.cuh"
#include "cuda/algorithms/launch_gemm.cuh"

namespace jaxconv::cuda {

void implicit_gemm(const Job& job) { launch_gemm<FmaCores, Engine::kFma>(job); }

}  // namespace jaxconv::cuda
