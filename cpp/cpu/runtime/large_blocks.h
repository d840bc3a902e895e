// Makes glibc's heap reuse XLA's large blocks, once keep_memory() has stopped it from shrinking.
//
// posix_memalign looks for a free block that is larger than the request by the alignment. So the
// block of the step before is just too small, and the heap grows to several times a step's memory.
#pragma once

#include <string_view>

namespace jaxconv::cpu {

// Sends the calls of posix_memalign from the loaded libraries under `folder` through a wrapper.
// Every block still comes from glibc, so anyone may free it. Returns how many libraries it changed.
int wrap_aligned_allocation(std::string_view folder);

}  // namespace jaxconv::cpu
