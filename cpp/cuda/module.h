// The Python interface of the CUDA back end, which the emulator's module has too.
#pragma once

#include "bindings.h"
#include "cuda/device.h"
#include "cuda/handlers.h"

namespace jaxconv::cuda {

inline nb::object by_stage(const Stages& stages) {
  nb::dict handlers;
  handlers["initialize"] = capsule_of(stages.initialize);
  handlers["execute"] = capsule_of(stages.execute);
  return handlers;
}

inline void define_module(nb::module_& module) {
  define_handlers(module, {{"fprop", by_stage(kFprop)},
                           {"dgrad", by_stage(kDgrad)},
                           {"wgrad", by_stage(kWgrad)},
                           {"logical", by_stage(kLogical)},
                           {"clock", by_stage(kClock)}});

  // Raises if there is no device, or if the driver is older than the runtime.
  module.def("device", [](int ordinal) {
    const Device device = device_at(ordinal);
    return nb::make_tuple(device.compute_capability, device.multiprocessors, device.shared_bytes);
  });
  module.def("workspace_bytes", [](nb::handle request, int64_t replicas) {
    return workspace_bytes(problem_from(request), replicas);
  });
  module.def("roofline_cycles", [](nb::handle request, int capability, int multiprocessors,
                                   int shared_bytes) {
    return roofline_cycles(problem_from(request), {capability, multiprocessors, shared_bytes});
  });
  module.def("candidates",
             [](nb::handle request, int capability, int multiprocessors, int shared_bytes) {
               require(multiprocessors >= 1, "multiprocessors must be at least 1");
               const Problem problem = problem_from(request);
               return to_python(candidates(problem, {capability, multiprocessors, shared_bytes},
                                           workspace_bytes(problem, 1)));
             });
}

}  // namespace jaxconv::cuda
