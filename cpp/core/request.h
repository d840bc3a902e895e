// Turns shapes and attributes, which anyone can send, into a Problem that kernels can trust.
#pragma once

#include <span>
#include <stdexcept>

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
  Extents extension = {};  // low and high for each axis: padding that is done outside the call
  Extents borders = {};    // a Border for each axis, or none for zeros
  int64_t groups = 1;
  bool flip = false;
  bool highest_precision = false;
  // Of the arrays. The shapes above are in the usual order even so.
  bool channels_first = false;
  bool transposed_filter = false;
  bool taps_last = false;
  bool is_prepared = false;
};

// Throws std::invalid_argument, naming the cause.
Problem checked_problem(const Request& request);

inline constexpr int kMaxTailSums = 8;

struct TailRequest {
  Head head;
  int64_t samples;  // that it tells apart
  int64_t sums;     // over pixels
  int64_t summed_row_bytes;
};

// On CUDA. The tail's samples become replicas, so that no tile has two of them.
Problem with_tail(Problem problem, const TailRequest& tail);

inline void require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(expectation);
}

}  // namespace jaxconv
