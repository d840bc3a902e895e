// Packs or transforms a filter once, for many calls.
//
// The form goes by the plan, and so by the CPU and its threads. It starts with a stamp of its
// layout. A call whose own plan has another stamp ignores it, and reads w itself.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "core/problem.h"
#include "cpu/support/parallel.h"

namespace jaxconv::cpu {

void prepare(const Call& call, std::string_view algorithm, std::span<std::byte> form,
             const Pool& pool);

// Has the call use the form, if it fits.
void adopt(Call& call, std::span<const std::byte> form, std::string_view algorithm, int threads);

}  // namespace jaxconv::cpu
