#pragma once

#include "cuda/launch.h"
#include "cuda/plan.h"

namespace jaxconv::cuda {

inline Device device_at(int ordinal) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, ordinal), "reading the device's attributes");
    return value;
  };
  return {10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor),
          attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

// XLA makes the stream's device current before it calls a handler. Nothing is cached, since the
// next call may be for another card.
inline Device current_device() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "finding the current device");
  return device_at(ordinal);
}

}  // namespace jaxconv::cuda
