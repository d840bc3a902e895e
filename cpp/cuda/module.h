// The Python interface of the CUDA back end, which the emulator's module has too.
#pragma once

#include "bindings.h"
#include "cuda/device.h"
#include "cuda/handlers.h"

namespace jaxconv::cuda {

inline void define_module(nb::module_& module) {
  define_handlers(module, jaxconv_cuda_fprop, jaxconv_cuda_dgrad, jaxconv_cuda_wgrad);

  // Raises if there is no device, or if the driver is older than the runtime.
  module.def("multiprocessors", [](int ordinal) { return device_at(ordinal).multiprocessors; });
  module.def("workspace_bytes",
             [](nb::handle request) { return workspace_bytes(problem_from(request)); });
  module.def("candidates", [](nb::handle request, int multiprocessors) {
    require(multiprocessors >= 1, "multiprocessors must be at least 1");
    const Problem problem = problem_from(request);
    return to_python(
        candidates(problem, {multiprocessors}, problem.replicas * workspace_bytes(problem)));
  });
}

}  // namespace jaxconv::cuda
