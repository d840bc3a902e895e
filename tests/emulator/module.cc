#include "cuda/runtime/module.h"

#include <dlfcn.h>

#include "machine.h"
#include "probes.h"

namespace {

// As the module's table of symbols has them.
nanobind::set offsets_of(const std::set<const void*>& kernels) {
  nanobind::set offsets;
  for (const void* kernel : kernels) {
    Dl_info module{};
    dladdr(kernel, &module);
    offsets.add(static_cast<const char*>(kernel) - static_cast<const char*>(module.dli_fbase));
  }
  return offsets;
}

}  // namespace

NB_MODULE(emulator, module) {
  using namespace jaxconv::emulator;
  using namespace nanobind::literals;
  jaxconv::cuda::define_module(module);
  module.def("use_architecture", use_architecture, "name"_a, "compiled_for"_a = 0,
             "multiprocessors"_a = 0);
  module.def(
      "set_options",
      [](bool backwards, bool counts_banks, int64_t last_blocks) {
        set_options({backwards, counts_banks, last_blocks});
      },
      "backwards"_a = false, "counts_banks"_a = false, "last_blocks"_a = 0);
  module.def("fail_next_launch", fail_next_launch);
  module.def("take_counts", [] {
    const Counts counts = take_counts();
    nanobind::dict named;
    named["launches"] = counts.launches;
    named["wavefronts"] = counts.banks.wavefronts;
    named["conflicts"] = counts.banks.conflicts;
    named["copied_bytes"] = counts.copied_bytes;
    named["loaded"] = offsets_of(counts.loaded);
    named["launched"] = offsets_of(counts.launched);
    return named;
  });
  // XLA's CPU back end has no initialize stage, so a test calls that handler as any other.
  module.attr("load_fprop") = jaxconv::capsule_of(jaxconv::cuda::emulated_load_fprop);
  module.attr("compiler") = JAXCONV_COMPILER;
  module.attr("is_sanitized") = JAXCONV_IS_SANITIZED != 0;
  module.def("run_probe", run_probe);
}
