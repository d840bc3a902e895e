// Applies the epilogue to rows of pixels that have too few channels to fill a vector each.
#pragma once

#include <algorithm>

#include "cpu/kernels/kernels.h"
#include "cpu/runtime/scratch.h"

namespace jaxconv::cpu {

template <class Acc>
class RowEpilogue {
 public:
  RowEpilogue(const Call& call, const Kernels<Acc>& kernels, int64_t max_pixels)
      : epilogue_(call.epilogue),
        kernels_(kernels),
        channels_(call.problem.result_channels()),
        bias_(epilogue_.bias ? max_pixels * channels_ : 0) {
    for (int64_t i = 0; epilogue_.bias && i < max_pixels; ++i) {
      std::copy_n(static_cast<const Acc*>(epilogue_.bias), channels_, bias_.data() + i * channels_);
    }
  }

  // `sums` holds all channels of `count` pixels, from number `pixel` of the result on.
  void operator()(const Acc* sums, int64_t pixel, int64_t count) const {
    const int64_t only_row = 0;
    kernels_.apply_epilogue({.epilogue = &epilogue_,
                             .sums = sums,
                             .sums_pitch = 0,
                             .bias = epilogue_.bias ? bias_.data() : nullptr,
                             .first = pixel * channels_,
                             .result_rows = &only_row,
                             .rows = 1,
                             .columns = count * channels_});
  }

 private:
  const Epilogue& epilogue_;
  const Kernels<Acc>& kernels_;
  int64_t channels_;
  AlignedArray<Acc> bias_;  // repeated for each pixel
};

}  // namespace jaxconv::cpu
