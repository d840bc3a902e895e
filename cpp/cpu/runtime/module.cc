#include <nanobind/ndarray.h>

#include "core/causal.h"
#include "core/op.h"
#include "cpu/runtime/handlers.h"
#include "cpu/runtime/large_blocks.h"
#include "cpu/runtime/preparation.h"
#include "cpu/runtime/run.h"
#include "cpu/support/counters.h"
#include "cpu/support/scratch.h"
#include "ffi/bindings.h"

NB_MODULE(cpu, module) {
  using namespace jaxconv;
  using namespace jaxconv::cpu;
  define_common(module, targets());

  nb::list operations;
  for (const OpInfo& each : kOps) operations.append(nb::cast(each.name));
  module.attr("operations") = operations;
  module.attr("max_causal_taps") = kMaxCausalTaps;
  module.attr("max_causal_history") = kMaxCausalHistory;
  module.attr("causal_band") = kCausalBand;
  module.def("isas", [] {
    std::vector<std::string_view> names;
    for (const Isa& isa : built_isas()) {
      if (isa.runs_here) names.push_back(isa.name);
    }
    return names;
  });
  module.def("built_isas", [] {
    std::vector<std::string_view> names;
    for (const Isa& isa : built_isas()) names.push_back(isa.name);
    return names;
  });
  module.def("current_isa", [] { return current_isa().name; });
  module.def("use_isa", use_isa);
  module.def("keep_large_blocks", keep_large_blocks);
  module.def("set_keeping", set_keeping);
  module.def("hold_form",
             [](const nb::bytes& digest, const nb::ndarray<const uint8_t, nb::c_contig>& form) {
               using Owner = std::shared_ptr<HeldForm>;
               const auto bytes = std::as_bytes(std::span(form.data(), form.size()));
               return nb::capsule(new Owner(hold_form({digest.c_str(), digest.size()}, bytes)),
                                  [](void* owner) noexcept { delete static_cast<Owner*>(owner); });
             });
  module.def("held_form", [](const nb::bytes& digest) {
    const auto form = find_form({digest.c_str(), digest.size()});
    require(form != nullptr, "no such form is held");
    return nb::bytes(form->memory.get(), form->size);
  });
  module.def("limit_threads", limit_threads);
  module.def("assembled_runs", [] { return assembled_runs.load(); });
  module.def("absorbed_tails", [] { return absorbed_tails.load(); });
  module.def("kept_bytes", kept_bytes);
  module.def("take_peak_scratch_bytes", take_peak_scratch_bytes);
  // With a name, for any instruction set of the build, whether or not this CPU runs it.
  module.def(
      "candidates",
      [](const nb::dict& entries, int threads, std::string_view name) {
        require(threads >= 1, "threads must be at least 1");
        const auto isa = std::ranges::find(built_isas(), name, &Isa::name);
        require(name.empty() || isa != built_isas().end(), "the build has no such instruction set");
        const PythonRequest request(entries);
        const Hardware hardware = this_hardware(name.empty() ? current_isa() : *isa, threads);
        return to_python(candidates(request.problem(), hardware));
      },
      nb::arg("request"), nb::arg("threads"), nb::arg("isa") = "");
}
