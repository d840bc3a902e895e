#include "cuda/runtime/module.h"

NB_MODULE(cuda, module) { jaxconv::cuda::define_module(module); }
