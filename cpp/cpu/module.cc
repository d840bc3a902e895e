#include "bindings.h"
#include "cpu/handlers.h"
#include "cpu/run.h"

NB_MODULE(cpu, module) {
  using namespace jaxconv;
  using namespace jaxconv::cpu;
  define_handlers(module, {{"fprop", capsule_of(jaxconv_cpu_fprop)},
                           {"dgrad", capsule_of(jaxconv_cpu_dgrad)},
                           {"wgrad", capsule_of(jaxconv_cpu_wgrad)},
                           {"logical", capsule_of(jaxconv_cpu_logical)}});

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
  // With a name, for any instruction set of the build, whether or not this CPU runs it.
  module.def(
      "candidates",
      [](nb::handle request, int threads, std::string_view name) {
        require(threads >= 1, "threads must be at least 1");
        const auto named = std::ranges::find(built_isas(), name, &Isa::name);
        require(name.empty() || named != built_isas().end(),
                "the build has no such instruction set");
        return to_python(candidates(problem_from(request),
                                    this_hardware(name.empty() ? current_isa() : *named, threads)));
      },
      nb::arg("request"), nb::arg("threads"), nb::arg("isa") = "");
}
