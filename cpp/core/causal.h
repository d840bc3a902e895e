// A short depthwise filter along a stream, with what came before it and with segments:
//
//   z[t] = bias + sum over k of w[k] * x[t - history + k * dilation],   y = activation(z)
//
// Steps before 0 are in the state, and have the id of step 0. A term counts only if its step has
// the id of t. It is left out, and not multiplied by zero, so a NaN stays in its segment.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace jaxconv {

inline constexpr int64_t kMaxCausalTaps = 32;
inline constexpr int64_t kMaxCausalHistory = 128;
inline constexpr int64_t kCausalBand = 256;  // the steps that share one partial sum

// Images are [samples, steps, channels], or [samples, channels, steps] with channels first.
struct Causal {
  DType type;
  int64_t samples;
  int64_t steps;
  int64_t channels;
  int64_t taps;
  int64_t dilation;
  int64_t history;  // (taps - 1) * dilation
  int64_t bands;
  bool channels_first;
  Activation activation;

  const void* x;
  const float* weights;  // [samples, taps + 1, channels], with the bias last
  const void* state;     // an image of `history` steps
  const int32_t* ids;    // [samples, steps], or null
  void* result;          // y, or dx

  // Null, but for the gradient.
  const void* dy;
  float* partials;  // [samples, bands, taps + 1, channels], which add up to the weights' cotangent
  void* dstate;

  template <class Visit>
  void for_each_address(const Visit& visit) {
    visit(x), visit(weights), visit(state), visit(ids), visit(result);
    visit(dy), visit(partials), visit(dstate);
  }
};

}  // namespace jaxconv
