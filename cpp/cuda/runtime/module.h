// The Python interface of the CUDA back end, which the emulator's module has too.
#pragma once

#include "cuda/algorithms/pooling/max_pool.h"
#include "cuda/planning/description.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/handlers.h"
#include "ffi/bindings.h"

namespace jaxconv::cuda {

inline void define_module(nb::module_& module) {
  define_common(module, targets());

  // Raises if there is no device, or if the driver is older than the runtime.
  module.def("device", [](int ordinal) {
    const Device device = device_at(ordinal);
    return nb::make_tuple(device.compute_capability, device.multiprocessors, device.shared_bytes);
  });
  module.def("workspace_bytes", [](const nb::dict& request, int64_t replicas) {
    return workspace_bytes(PythonRequest(request).problem(), replicas);
  });
  // Its refusal, and the bytes of its workspace.
  module.def("plan_max_pool_gradient", [](const nb::dict& request) {
    const Problem problem = PythonRequest(request).problem();
    const Candidate<Plan> only = plan_max_pool_gradient(problem);
    return nb::make_tuple(only.refusal, workspace_used(problem, only.plan));
  });
  module.def("roofline_cycles",
             [](const nb::dict& request, int capability, int multiprocessors, int shared_bytes) {
               return roofline_cycles(PythonRequest(request).problem(),
                                      {capability, multiprocessors, shared_bytes});
             });
  module.def("candidates",
             [](const nb::dict& request, int capability, int multiprocessors, int shared_bytes) {
               require(multiprocessors >= 1, "multiprocessors must be at least 1");
               const Problem problem = PythonRequest(request).problem();
               return to_python(candidates(problem, {capability, multiprocessors, shared_bytes},
                                           workspace_bytes(problem, 1)));
             });
}

}  // namespace jaxconv::cuda
