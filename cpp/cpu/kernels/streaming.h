// The leaves that stream through memory: normalisation, activations, pooling and causal filters.
// Each instruction set fills one table of them. As in kernels.h, only plain data crosses this
// header.
#pragma once

#include <cstdint>

#include "core/affine.h"
#include "core/causal.h"

namespace jaxconv::cpu {

// Dense rows, from element `first` of each array. Arrays of float are padded to whole vectors.
struct Rows {
  int64_t first;
  int64_t count;
  int64_t columns;
};

// For each column c, with k = sums[0][c]: sums[1][c] += x - k, and sums[2][c] += (x - k)^2.
struct ColumnMoments {
  const void* x;
  int64_t first;
  const int64_t* rows;  // from `first`, in elements
  int64_t count;
  int64_t columns;
  bool starts;  // from zero, and with k taken from the first row, so that little cancels
  float* sums[3];
};

// sums[0][r] and sums[1][r] are the moments of row r.
struct RowMoments {
  Rows rows;
  const void* x;
  float* sums[2];
};

// result = y, as in core/affine.h. With dy, result = dz unless it is null, and for u = x - centres:
//
//   column_sums[0] += dz * row_scale      row_sums[0] = the cotangent of the row's centre
//   column_sums[1] += dz * row_scale * u  row_sums[1] = that of its scale
//   column_sums[2] += dz
struct AffineRows {
  Rows rows;
  Activation activation;
  const void* x;
  const void* residual;
  const void* dy;
  void* result;
  const float* coefficients[kCoefficients];
  const float* row_coefficients[kRowCoefficients];  // or null
  float* column_sums[kCoefficients];
  float* row_sums[kRowCoefficients];
};

// Some channels of one row of windows. Offsets are in elements.
struct PoolRow {
  Axis axis;
  const int64_t* sources;  // of the rows of x that the windows cover, or -1 for padding
  int64_t source_count;
  int64_t target;  // of the row of y
  int64_t pitch;   // of a pixel
  int64_t channels;
  const void* x;
  const void* dy;
  void* result;  // y, or dx, to which the gradient is added
};

// Some channels of one sample. With channels last it is one band, and else any number of them.
struct CausalPart {
  int64_t sample;
  int64_t begin;
  int64_t end;
  int64_t first_channel;
  int64_t channels;
  const int32_t* ids;  // or null; readable from step -history to a vector past steps + history
  float* ring;         // for the gradient with channels last: history + 1 rows of dz
  int64_t ring_pitch;
};

struct StreamingKernels {
  void (*column_moments)(const ColumnMoments&);
  void (*row_moments)(const RowMoments&);
  void (*affine)(const AffineRows&);
  void (*affine_gradient)(const AffineRows&);
  void (*max_pool)(const PoolRow&);
  void (*max_pool_gradient)(const PoolRow&);
  void (*causal[2])(const Causal&, const CausalPart&);  // by `channels_first`
};

struct StreamingSet {
  StreamingKernels float32;
  StreamingKernels bfloat16;
  StreamingKernels float16;
};

}  // namespace jaxconv::cpu
