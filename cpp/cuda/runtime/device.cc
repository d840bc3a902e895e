#include "cuda/runtime/device.h"

#include <future>

#include "cuda/algorithms/algorithms.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {

// A thread of its own leaves the caller's current device alone.
Device device_at(int ordinal) {
  const auto ask = [ordinal] {
    check(cudaSetDevice(ordinal), "choosing the device");
    return current_device();
  };
  return std::async(std::launch::async, ask).get();
}

Device current_device() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "finding the current device");
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, ordinal), "reading the device's attributes");
    return value;
  };
  const int card = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                   attribute(cudaDevAttrComputeCapabilityMinor);
  // Code that was compiled for an older card runs on this one, but its tensor-core kernels are
  // empty.
  const int compiled = compiled_capability();
  return {compiled < kAmpere ? compiled : card, attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

}  // namespace jaxconv::cuda
