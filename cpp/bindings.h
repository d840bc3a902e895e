// The Python interface that every extension module has.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>
#include <vector>

#include "request.h"

namespace jaxconv {

namespace nb = nanobind;

// `request` is a jaxconv._native.Request.
inline Problem problem_from(nb::handle request) {
  const auto list = [&](const char* name) {
    return nb::cast<std::vector<int64_t>>(request.attr(name));
  };
  return checked_problem({.pass = pass_named(nb::cast<std::string>(request.attr("name"))),
                          .type = type_named(nb::cast<std::string>(request.attr("dtype"))),
                          .x = list("x"),
                          .w = list("w"),
                          .y = list("y"),
                          .stride = list("stride"),
                          .dilation = list("dilation"),
                          .pad = list("pad"),
                          .groups = nb::cast<int64_t>(request.attr("groups")),
                          .flip = nb::cast<bool>(request.attr("flip")),
                          .highest_precision = nb::cast<bool>(request.attr("highest_precision"))});
}

// Rows of (algorithm, variant, refusal, cycles, scratch bytes, the plan in words, automatic,
// substitute).
template <class Candidates>
nb::list to_python(const Candidates& candidates) {
  nb::list rows;
  for (const auto& [algorithm, refusal, cycles, plan, variant, automatic, is_substitute] :
       candidates) {
    rows.append(nb::make_tuple(algorithm, variant, refusal, cycles, plan.scratch_bytes,
                               refusal.empty() ? describe(plan) : "", automatic, is_substitute));
  }
  return rows;
}

template <class Handler>
nb::capsule capsule_of(Handler* handler) {
  const void* address = reinterpret_cast<void*>(handler);
  return nb::capsule(address);
}

// Each is what `jax.ffi.register_ffi_target` takes.
inline void define_handlers(nb::module_& module,
                            std::initializer_list<std::pair<const char*, nb::object>> targets) {
  nb::dict handlers;
  for (const auto& [name, handler] : targets) handlers[name] = handler;
  module.attr("handlers") = handlers;
  module.attr("jaxlib_version") = JAXCONV_JAXLIB_VERSION;
}

}  // namespace jaxconv
