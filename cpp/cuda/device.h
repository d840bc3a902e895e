#pragma once

#include "cuda/launch.h"
#include "cuda/plan.h"

namespace jaxconv::cuda {

inline Device device_at(int ordinal) {
  Device device{};
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal),
        "reading the device's attributes");
  return device;
}

// XLA makes the stream's device current before it calls a handler.
inline Device current_device() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "finding the current device");
  return device_at(ordinal);
}

}  // namespace jaxconv::cuda
