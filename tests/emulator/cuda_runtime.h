// The part of the CUDA runtime that jaxconv uses, on the host. Launches run before they return.
#pragma once

#include <cstddef>
#include <functional>

// NOLINTBEGIN: the names are CUDA's
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct EmulatedStream;
using cudaStream_t = EmulatedStream*;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t cudaGetDevice(int* ordinal);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t launch_emulated(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096, "kernel parameters are limited to 4 KB");
  return launch_emulated(*config, [&] { kernel(params); });
}
// NOLINTEND
