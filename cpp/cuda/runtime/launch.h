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

// CUDA loads a kernel at its first use, and waits for the whole card to do so. Beside a collective
// that waits for this stream, that would never end. So each call is first made with `only_loads`,
// before XLA starts the program.
struct Stream {
  cudaStream_t handle = nullptr;
  bool only_loads = false;
};

struct Launch {
  int64_t blocks;
  int threads;
  int64_t shared_bytes;
  Stream stream;
};

// Loads a kernel, and gives it the shared memory that it needs.
template <class Kernel>
cudaLaunchConfig_t prepared(const char* name, Kernel* kernel, const Launch& shape) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), name);
  if (shape.shared_bytes > attributes.maxDynamicSharedSizeBytes) {
    // All that the card has, or another thread could lower the limit before this one launches.
    int ordinal = 0;
    int most = 0;
    check(cudaGetDevice(&ordinal), name);
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal), name);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), name);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = shape.stream.handle;
  return config;
}

template <class Params>
void launch(const char* name, void (*kernel)(Params), const Launch& shape, const Params& params) {
  const cudaLaunchConfig_t config = prepared(name, kernel, shape);
  if (!shape.stream.only_loads) check(cudaLaunchKernelEx(&config, kernel, params), name);
}

}  // namespace jaxconv::cuda
