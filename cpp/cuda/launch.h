// The CUDA runtime, with its errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace jaxconv::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears it
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(error));
}

struct Launch {
  int64_t blocks;
  int threads;
  int64_t shared_bytes;
  cudaStream_t stream;
};

template <class Params>
void launch(const char* name, void (*kernel)(Params), const Launch& shape, const Params& params) {
  // The limit is set per device, and this may be the kernel's first launch on the current one.
  constexpr int64_t kDefaultSharedBytes = 48 << 10;
  if (shape.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)),
          name);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = shape.stream;
  check(cudaLaunchKernelEx(&config, kernel, params), name);
}

}  // namespace jaxconv::cuda
