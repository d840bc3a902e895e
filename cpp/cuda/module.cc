#include "cuda/module.h"

NB_MODULE(cuda, module) { jaxconv::cuda::define_module(module); }
