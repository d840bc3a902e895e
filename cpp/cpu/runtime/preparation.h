// Packs or transforms a filter once, for many calls.
//
// The form goes by the plan, and so by the CPU and its threads. It starts with a stamp of its
// layout. A call whose own plan has another stamp ignores it, and reads w itself.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "core/problem.h"
#include "cpu/planning/plan.h"
#include "cpu/support/parallel.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {

void prepare(const Call& call, std::string_view algorithm, std::span<std::byte> form,
             const Pool& pool);

inline constexpr size_t kDigestBytes = 32;

struct HeldForm {
  Memory memory;
  size_t size;

  std::span<const std::byte> content() const {
    return {static_cast<std::byte*>(memory.get()), size};
  }
};

// `find_form` gives a copy of the form for as long as the result lives, and otherwise null.
std::shared_ptr<HeldForm> hold_form(std::string_view digest, std::span<const std::byte> form);
std::shared_ptr<HeldForm> find_form(std::string_view digest);

// Has the call use the form, if it fits the plan of the prepared problem.
void adopt(Call& call, std::span<const std::byte> form, const Plan& plan);

}  // namespace jaxconv::cpu
