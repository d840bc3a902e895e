// Applies the epilogue to rows of pixels that have too few channels to fill a vector each.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/kernels/kernels.h"
#include "cpu/runtime/scratch.h"

namespace jaxconv::cpu {

template <class Acc>
class RowEpilogue {
 public:
  // A pixel holds `channels` of the result's channels.
  RowEpilogue(const Call& call, const Kernels<Acc>& kernels, int64_t max_pixels, int64_t channels)
      : epilogue_(call.epilogue),
        kernels_(kernels),
        channels_(channels),
        bias_size_(epilogue_.bias ? max_pixels * channels : 0),
        bias_(bias_size_) {
    start_at(0);
  }

  // Says which channel a pixel starts with.
  void start_at(int64_t channel) {
    if (!epilogue_.bias || std::exchange(first_channel_, channel) == channel) return;
    std::copy_n(static_cast<const Acc*>(epilogue_.bias) + channel, channels_, bias_.data());
    for (int64_t done = channels_; done < bias_size_; done *= 2) {
      std::copy_n(bias_.data(), std::min(done, bias_size_ - done), bias_.data() + done);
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
  int64_t first_channel_ = -1;
  int64_t bias_size_;
  AlignedArray<Acc> bias_;  // repeated for each pixel
};

}  // namespace jaxconv::cpu
