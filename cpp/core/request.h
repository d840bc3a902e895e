// Turns shapes and attributes, which anyone can send, into a Problem that kernels can trust.
#pragma once

#include <span>
#include <stdexcept>

#include "core/borders.h"
#include "core/problem.h"

namespace jaxconv {

using Extents = std::span<const int64_t>;

struct Request {
  Pass pass;
  DType type;
  Extents x;  // [*replicas, *batch, *input, inputs]
  Extents w;  // [*replicas, *kernel, inputs / groups, outputs]
  Extents y;  // [*replicas, *batch, *output, outputs]
  Extents stride = {};
  Extents dilation = {};
  Extents pad = {};
  Extents extension = {};  // low and high for each axis: what a padding mode has added to x already
  Extents borders = {};    // a Border for each axis, or none for zeros
  int64_t groups = 1;
  bool flip = false;
  bool highest_precision = false;
};

// Throws std::invalid_argument, naming the cause.
Problem checked_problem(const Request& request);

// Those of a checked request. Throws unless its pass is a plain gather across them.
Borders checked_borders(const Request& request, const Problem& problem);

// Whether the padding of a checked request suggests that one of its axes is time.
bool is_causal(const Request& request);

inline void require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(expectation);
}

}  // namespace jaxconv
