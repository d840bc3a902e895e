// Decodes the custom calls of what surrounds a convolution. Any leading axes count as samples.
#pragma once

#include <utility>

#include "core/affine.h"
#include "core/pooling.h"
#include "ffi/frame.h"

namespace jaxconv {

// x -> the moments. Attribute: by_row.
Moments decode_moments(const Frame& frame);

// x, coefficients, [row coefficients], [residual] -> y.
// Attributes: activation, has_rows, has_residual.
std::pair<Affine, void*> decode_affine(const Frame& frame);

// The same, then dy -> the cotangents of the coefficients, [of the row coefficients], [dz].
// One more attribute: gives_dz.
std::pair<Affine, AffineGradient> decode_affine_gradient(const Frame& frame);

// x -> y, or x, dy -> dx. Attributes: window, stride, dilation, pad.
MaxPool decode_max_pool(const Frame& frame, bool is_gradient);

}  // namespace jaxconv
