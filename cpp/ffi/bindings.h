// The Python interface that every extension module has.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <string>
#include <vector>

#include "core/names.h"
#include "ffi/table.h"
#include "ffi/targets.h"

namespace jaxconv {

namespace nb = nanobind;

// Reads the dictionary that Task.request gives.
class PythonRequest {
 public:
  explicit PythonRequest(nb::dict entries) : entries_(std::move(entries)) {
    const Request request =
        with_whole_geometry({.pass = named<Pass>("pass", get<std::string>("pass"), kPassNames),
                             .type = named<DType>("type", get<std::string>("dtype"), kTypeNames),
                             .x = per_axis("x"),
                             .w = per_axis("w"),
                             .y = per_axis("y"),
                             .channels_first = entries_.contains("channels_first"),
                             .transposed_filter = entries_.contains("taps_last"),
                             .taps_last = entries_.contains("taps_last"),
                             .is_prepared = entries_.contains("is_prepared")},
                            *this);
    problem_ = checked_problem(request);
    if (entries_.contains("head"))
      problem_ = with_tail(problem_, tail_request(*this, get<std::string>("head")));
  }

  const Problem& problem() const { return problem_; }

  template <class T>
  T get(const char* name) const {
    return nb::cast<T>(entries_[name]);
  }
  Extents per_axis(const char* name) {
    return lists_.emplace_back(get<std::vector<int64_t>>(name));
  }

 private:
  nb::dict entries_;
  std::deque<std::vector<int64_t>> lists_;
  Problem problem_;
};

// Rows for Python's Candidate.
template <class Candidates>
nb::list to_python(const Candidates& candidates) {
  nb::list rows;
  for (const auto& [algorithm, refusal, cycles, plan, variant, automatic, is_substitute] :
       candidates) {
    nb::dict figures;
    for (const auto& [name, value] : facts(plan)) figures[nb::cast(name)] = value;
    rows.append(nb::make_tuple(algorithm, variant, refusal, cycles, plan.scratch_bytes,
                               refusal.empty() ? describe(plan) : "", figures, automatic,
                               is_substitute));
  }
  return rows;
}

inline nb::capsule capsule_of(XLA_FFI_Handler* handler) {
  const void* address = reinterpret_cast<void*>(handler);
  return nb::capsule(address);
}

inline nb::tuple to_tuple(Names names) {
  return nb::tuple(nb::cast(std::vector(names.begin(), names.end())));
}

inline void define_common(nb::module_& module, const std::vector<Target>& targets) {
  nb::dict handlers;  // as `jax.ffi.register_ffi_target` takes them
  for (const auto& [operation, version, execute, initialize] : targets) {
    nb::dict stages;
    if (initialize) stages["initialize"] = capsule_of(initialize);
    stages["execute"] = capsule_of(execute);
    handlers[nb::make_tuple(operation, version)] =
        initialize ? nb::object(stages) : nb::object(capsule_of(execute));
  }
  module.attr("handlers") = handlers;

  nb::list addends;
  for (const Addend& addend : kAddends) {
    if (addend.multiplies) continue;  // only exported programs have one
    addends.append(nb::make_tuple(addend.name, addend.per_channel, addend.factor, addend.in_place));
  }
  module.attr("addends") = addends;
  module.attr("passes") = to_tuple(kPassNames);
  module.attr("borders") = to_tuple(kBorderNames);
  module.attr("types") = to_tuple(kTypeNames);
  module.attr("activations") = to_tuple(Names(kActivationNames).subspan(1));
  module.attr("epilogue_activations") = to_tuple(kCudaActivationNames.subspan(1));
  module.attr("algorithms") = to_tuple(kAlgorithmNames);
  module.attr("max_rank") = kMaxRank;
  module.attr("jaxlib_version") = JAXCONV_JAXLIB_VERSION;
}

}  // namespace jaxconv
