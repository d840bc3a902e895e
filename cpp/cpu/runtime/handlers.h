#pragma once

#include <vector>

#include "ffi/targets.h"

namespace jaxconv::cpu {

std::vector<Target> targets();

}  // namespace jaxconv::cpu
