// Everything that kernels ask of the hardware. The emulator has a file of the same name, with the
// same functions in plain C++, so nothing else may use CUDA's built-ins or inline assembly.
#pragma once

#include <cuda_runtime.h>

namespace jaxconv::cuda {

inline constexpr int kWarpSize = 32;

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_index() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int block_count() { return static_cast<int>(gridDim.x); }

__device__ __forceinline__ void block_barrier() { __syncthreads(); }

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

// The value of the lane whose number differs by `mask`. The whole warp must call it.
template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffffU, value, mask);
}

}  // namespace jaxconv::cuda
