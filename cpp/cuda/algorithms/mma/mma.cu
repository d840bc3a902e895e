#include "cuda/algorithms/launch_gemm.cuh"
#include "cuda/algorithms/mma/tensor_cores.cuh"

namespace jaxconv::cuda {

void mma(const Job& job) { launch_gemm<TensorCores, Engine::kMma>(job); }

}  // namespace jaxconv::cuda
