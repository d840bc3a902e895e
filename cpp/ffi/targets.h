// The list of a back end's targets, which its module hands to Python.
#pragma once

#include <string_view>
#include <vector>

#include "core/names.h"
#include "ffi/decode.h"
#include "ffi/legacy/first_passes.h"
#include "xla/ffi/api/c_api.h"

namespace jaxconv {

// Programs call it jaxconv_<operation>_v<version>.
struct Target {
  std::string_view operation;
  int version;
  XLA_FFI_Handler* execute;
  XLA_FFI_Handler* initialize = nullptr;  // on CUDA, loads the kernels that `execute` launches
};

// Every version of every pass. make.operator()<kPass, kOptionsOf>(name, version) gives one.
template <class Make>
void add_passes(std::vector<Target>& targets, const Make& make) {
  const auto add = [&]<Pass kPass>() {
    const std::string_view name = kPassNames[static_cast<int>(kPass)];
    targets.push_back(make.template operator()<kPass, first_options_of>(name, 1));
    targets.push_back(make.template operator()<kPass, options_of>(name, 2));
  };
  add.template operator()<Pass::kFprop>();
  add.template operator()<Pass::kDgrad>();
  add.template operator()<Pass::kWgrad>();
}

}  // namespace jaxconv
