// Decodes the targets `moments`, `affine` and `affine_gradient`, which exported programs may name.
// Arrays are [*samples, pixels, channels]. Each call becomes programs that run one after another.
//
//   z = (x - centre - row_centre) * scale * row_scale + shift + residual,   y = activation(z)
#pragma once

#include <vector>

#include "core/program.h"
#include "ffi/frame.h"

namespace jaxconv {

// x -> [*samples, 2, channels or pixels]: the sums, and the squared distances from the mean.
// Attribute: by_row.
std::vector<Program> decode_moments(const Frame& frame);

// The same for a second result of fprop.
std::vector<Program> decode_result_moments(const Frame& frame, const Problem& problem);

// x, [*samples, 3, channels], [[*samples, 2, pixels]], [residual] -> y.
// Attributes: activation, has_rows, has_residual.
std::vector<Program> decode_affine(const Frame& frame);

// The same, then dy -> the cotangents of the coefficients, [of the row coefficients], [dz].
// One more attribute: gives_dz.
std::vector<Program> decode_affine_gradient(const Frame& frame);

}  // namespace jaxconv
