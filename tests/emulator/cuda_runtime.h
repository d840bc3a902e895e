// The part of the CUDA runtime that jaxconv uses, on the host. Launches run before they return.
#pragma once

#include <cstddef>
#include <functional>

// NOLINTBEGIN: the names are CUDA's
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct EmulatedStream;
using cudaStream_t = EmulatedStream*;
using cudaLibrary_t = void*;  // a shared library of the host
using cudaKernel_t = void*;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

enum cudaGetDriverEntryPointFlags { cudaEnableDefault };

struct cudaFuncAttributes {
  int ptxVersion;
  int maxDynamicSharedSizeBytes;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t cudaGetDevice(int* ordinal);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             cudaGetDriverEntryPointFlags flags, void* status);
cudaError_t fail_with(const char* cause);
cudaFuncAttributes load_kernel(const void* kernel);
cudaError_t raise_shared_limit(const void* kernel, int bytes);
cudaError_t launch_emulated(const cudaLaunchConfig_t& config, const void* kernel,
                            const std::function<void()>& thread);

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* image, void*, void*, unsigned,
                                void*, void*, unsigned);
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name);
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** parameters);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel* kernel) {
  *attributes = load_kernel(reinterpret_cast<const void*>(kernel));
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return raise_shared_limit(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096, "kernel parameters are limited to 4 KB");
  return launch_emulated(*config, reinterpret_cast<const void*>(kernel), [&] { kernel(params); });
}
// NOLINTEND
