#pragma once

#include "xla/ffi/api/c_api.h"

namespace jaxconv::cuda {

// A target's handlers, by XLA's stage. `initialize` loads the kernels that `execute` launches.
struct Stages {
  XLA_FFI_Handler* initialize;
  XLA_FFI_Handler* execute;
};

extern const Stages kFprop, kDgrad, kWgrad, kLogical, kClock;

#ifdef JAXCONV_EMULATED
extern XLA_FFI_Handler* const emulated_load_fprop;
#endif

}  // namespace jaxconv::cuda
