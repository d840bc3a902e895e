#pragma once

#include <vector>

#include "ffi/targets.h"

namespace jaxconv::cpu {

std::vector<Target> targets();

// XLA's pool has a thread for each core, however few of them a container may keep busy.
void limit_threads(int most);

}  // namespace jaxconv::cpu
