// Keeps a few of the large blocks that XLA frees, and gives them to its next steps.
//
// XLA allocates a step's temporaries as one block, which malloc maps and unmaps on every step.
#pragma once

#include <cstdint>
#include <string_view>

namespace jaxconv::cpu {

// Sends the aligned allocations and the frees of the loaded libraries under `folder` through the
// cache. Every block still comes from the process's allocator, so anyone may free it. Returns why
// that is not possible, or nothing.
std::string_view keep_large_blocks(std::string_view folder);

// Blocks are kept only while this is on. Returns what it was before.
bool set_keeping(bool keeps);

int64_t kept_bytes();

}  // namespace jaxconv::cpu
