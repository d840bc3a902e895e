#pragma once

#include <vector>

#include "ffi/targets.h"

namespace jaxconv::cuda {

std::vector<Target> targets();

#ifdef JAXCONV_EMULATED
extern XLA_FFI_Handler* const emulated_load_fprop;
#endif

}  // namespace jaxconv::cuda
