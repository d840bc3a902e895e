// Names the kernel that runs a plan with a tail, for the source that Python generates.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

struct Instance {
  std::string_view header;
  // A type with Params, kBlockThreads, kResidentBlocks and run<Tail>(Params, TailParams). It holds
  // nothing of the shapes that the kernel can read at run time, so that many layers share it.
  std::string kernel;
};

// The name of a template with those arguments, and that of an element's type.
std::string specialised(std::string name, std::initializer_list<std::string> arguments);
std::string name_of(DType type);

Instance instance_of(const Problem& problem, const Plan& plan);

}  // namespace jaxconv::cuda
