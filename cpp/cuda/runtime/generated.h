// Kernels that were compiled for one piece of work. Their machine code is an attribute of the
// custom call, so a compiled program needs no compiler and no cache of ours to run.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {

struct Generated {
  std::string kernel;  // the C++ type that was compiled; see planning/instance.h
  std::vector<const void*> entries;
};

// The same digest gives the same kernels, which stay loaded as long as the process lasts. `names`
// are those of the entry points, between spaces.
const Generated& loaded(std::string_view digest, std::string_view image, std::string_view kernel,
                        std::string_view names);

// An entry point takes one parameter or two.
void launch(const Generated& code, int entry, const Launch& shape, const void* first,
            const void* second = nullptr);

}  // namespace jaxconv::cuda
