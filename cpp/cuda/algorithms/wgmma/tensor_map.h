// Describes wgmma's operands to the copy engine. Every copy is a number of rows of 128 bytes, which
// arrive swizzled. float32 is rounded to TF32 on the way.
#pragma once

#include <cuda.h>

#include <string_view>

#include "cuda/algorithms/wgmma/window_bounds.h"

namespace jaxconv::cuda {

// Why the copy engine cannot gather these windows; empty if it can.
std::string_view windows_refusal(const Geometry& geometry);

// For copy_windows, `rows` windows at a time.
CUtensorMap windows_map(const void* source, const Problem& problem, const Geometry& geometry,
                        int rows);

struct Matrices {
  const void* data;
  int64_t count;
  int64_t rows;
  int64_t columns;
};

// For copy_box and store_box, `rows` rows at a time.
CUtensorMap matrices_map(const Matrices& matrices, DType type, int rows);

}  // namespace jaxconv::cuda
