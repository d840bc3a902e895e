#include "cuda/module.h"

#include "machine.h"
#include "probes.h"

NB_MODULE(emulator, module) {
  using namespace jaxconv::emulator;
  using namespace nanobind::literals;
  jaxconv::cuda::define_module(module);
  module.def("use_architecture", use_architecture);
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
    return named;
  });
  module.def("run_probe", run_probe);
}
