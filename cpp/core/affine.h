// What normalisation, a residual and an activation do to an array, in one pass over it:
//
//   z[n, p, c] = (x[n, p, c] - centre[n, c] - row_centre[n, p]) * scale[n, c] * row_scale[n, p]
//                + shift[n, c] + residual[n, p, c]
//   y = activation(z)
//
// The coefficients come from the moments of x, or from anywhere else. They are float32, as is all
// arithmetic.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace jaxconv {

// An array [samples, pixels, channels] of float32, bfloat16 or float16.
struct Activations {
  const void* data;
  DType type;
  int64_t samples;
  int64_t pixels;
  int64_t channels;

  int64_t size() const { return samples * pixels * channels; }
};

inline constexpr int kCoefficients = 3;     // centre, scale and shift
inline constexpr int kRowCoefficients = 2;  // centre and scale

struct Affine {
  Activations x;
  const float* coefficients;      // [samples, kCoefficients, channels]
  const float* row_coefficients;  // [samples, kRowCoefficients, pixels], or null
  const void* residual;           // like x, or null
  Activation activation;
};

// The cotangents of z and of the coefficients. That of x is dz times the scales.
struct AffineGradient {
  const void* dy;
  void* dz;  // or null
  float* coefficients;
  float* row_coefficients;
};

// The sum, and then the sum of squared distances from the mean.
struct Moments {
  Activations x;
  bool by_row;    // over each pixel's channels, and not each channel's pixels
  float* result;  // [samples, 2, channels or pixels]
};

}  // namespace jaxconv
