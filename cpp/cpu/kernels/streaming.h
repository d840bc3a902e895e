// The leaves that stream through memory: pooling and causal filters.
// Each instruction set fills one table of them. As in kernels.h, only plain data crosses this
// header.
#pragma once

#include <cstdint>

#include "core/causal.h"

namespace jaxconv::cpu {

inline constexpr int64_t kLinePadding = 32;

// Some channels of one row of windows. Offsets are in elements.
struct PoolRow {
  Axis axis;
  const int64_t* sources;  // of the rows of x that the windows cover, or -1 for padding
  int64_t source_count;
  int64_t target;  // of the row of y
  int64_t pitch;   // of a pixel
  int64_t channels;
  int64_t upcoming;  // the first value of x to prefetch
  int64_t pace;      // the values to prefetch for each value of y
  const void* x;
  const void* dy;
  void* result;      // y, or dx, to which the gradient is added
  int64_t* offsets;  // for the gradient with channels: room for one for each tap
  // For a plane: the pixels that the windows span, in the gradient for each source, and then
  // `kLinePadding` more.
  float* lines;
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
  void (*max_pool[2])(const PoolRow&);  // by whether it is a plane, which has one channel
  void (*max_pool_gradient[2])(const PoolRow&);
  void (*causal[2])(const Causal&, const CausalPart&);  // by `channels_first`
};

struct StreamingSet {
  StreamingKernels float32;
  StreamingKernels bfloat16;
  StreamingKernels float16;
};

}  // namespace jaxconv::cpu
