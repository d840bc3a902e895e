// The Python interface of the CUDA back end, which the emulator's module has too.
#pragma once

#include "cuda/algorithms/causal/causal.h"
#include "cuda/planning/description.h"
#include "cuda/planning/instance.h"
#include "cuda/planning/tail_plan.h"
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
  // The header and the type of the kernel that runs a request with a tail.
  module.def("instance", [](const nb::dict& request, std::string_view algorithm, int capability,
                            int multiprocessors, int shared_bytes) {
    const Problem problem = PythonRequest(request).problem();
    const Device device{capability, multiprocessors, shared_bytes};
    const auto all = candidates(problem, device, workspace_bytes(problem, 1));
    const auto [header, kernel] = instance_of(problem, choose(all, algorithm).plan);
    return nb::make_tuple(header, kernel);
  });
  // Likewise for a causal filter. The type is empty if only the prebuilt kernel can run it.
  module.def("causal_instance", [](const nb::dict& request) {
    Causal job{};
    job.type = named<DType>("type", nb::cast<std::string>(request["dtype"]), kTypeNames);
    job.activation = named<Activation>("activation", nb::cast<std::string>(request["activation"]),
                                       kActivationNames);
    job.steps = nb::cast<int64_t>(request["steps"]);
    job.channels = nb::cast<int64_t>(request["channels"]);
    job.taps = nb::cast<int64_t>(request["taps"]);
    job.dilation = nb::cast<int64_t>(request["dilation"]);
    job.channels_first = nb::cast<bool>(request["channels_first"]);
    const auto [header, kernel] = instance_of(job, nb::cast<bool>(request["has_ids"]),
                                              nb::cast<bool>(request["is_gradient"]));
    return nb::make_tuple(header, kernel);
  });
  module.attr("max_tail_sums") = kMaxTailSums;
  module.attr("max_tail_arrays") = kMaxTailArrays;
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
