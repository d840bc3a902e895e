// The list of a back end's targets, which its module hands to Python.
#pragma once

#include <string_view>
#include <vector>

#include "core/names.h"
#include "ffi/table.h"
#include "xla/ffi/api/c_api.h"

namespace jaxconv {

// Programs call it jaxconv_<operation>_v<version>.
struct Target {
  std::string_view operation;
  int version;
  XLA_FFI_Handler* execute;
  XLA_FFI_Handler* initialize = nullptr;  // on CUDA, loads the kernels that `execute` launches
};

// Every version of every pass. make.operator()<kPass, kVersion>(name) gives one.
template <int kVersion = 1, class Make>
void add_passes(std::vector<Target>& targets, const Make& make) {
  [&]<Pass... kPass>() {
    (targets.push_back(
         make.template operator()<kPass, kVersion>(kPassNames[static_cast<int>(kPass)])),
     ...);
  }.template operator()<Pass::kFprop, Pass::kDgrad, Pass::kWgrad>();
  if constexpr (kVersion < kNewestVersion) add_passes<kVersion + 1>(targets, make);
}

}  // namespace jaxconv
