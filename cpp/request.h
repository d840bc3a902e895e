// Turns shapes and attributes, which anyone can send, into a Problem that kernels can trust.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "problem.h"

namespace jaxconv {

using Extents = std::span<const int64_t>;

struct Request {
  Pass pass;
  DType type;
  Extents x;  // [*replicas, *batch, *input, inputs]
  Extents w;  // [*replicas, *kernel, inputs / groups, outputs]
  Extents y;  // [*replicas, *batch, *output, outputs]
  Extents stride;
  Extents dilation;
  Extents pad;
  int64_t groups;
  bool flip;
  bool highest_precision;
};

// These throw std::invalid_argument, naming the cause.
Problem checked_problem(const Request& request);
Pass pass_named(std::string_view name);
DType type_named(std::string_view name);
Activation activation_named(std::string_view name);

inline void require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(expectation);
}

}  // namespace jaxconv
