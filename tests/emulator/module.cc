#include "cuda/module.h"

#include "machine.h"
#include "probes.h"

NB_MODULE(emulator, module) {
  using namespace jaxconv::emulator;
  jaxconv::cuda::define_module(module);
  module.def("use_architecture", use_architecture);
  module.def("run_backwards", run_backwards);
  module.def("fail_next_launch", fail_next_launch);
  module.def("launch_count", launch_count);
  module.def("run_probe", run_probe);
}
