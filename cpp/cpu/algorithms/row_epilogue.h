// Applies the epilogue to rows of pixels that have too few channels to fill a vector each.
#pragma once

#include <utility>

#include "cpu/algorithms/channel_table.h"
#include "cpu/kernels/kernels.h"

namespace jaxconv::cpu {

template <class Acc>
class RowEpilogue {
 public:
  // A pixel holds `channels` of the result's channels.
  RowEpilogue(const Call& call, const Kernels<Acc>& kernels, int64_t max_pixels, int64_t channels)
      : epilogue_(call.epilogue),
        kernels_(kernels),
        channels_(channels),
        table_(call, max_pixels * channels) {
    start_at(0);
  }

  // Says which channel a pixel starts with.
  void start_at(int64_t channel) {
    if (std::exchange(first_channel_, channel) != channel) table_.fill(channel, channels_);
  }

  // `sums` holds all channels of `count` pixels, from number `pixel` of the result on.
  void operator()(const Acc* sums, int64_t pixel, int64_t count) const {
    const int64_t only_row = 0;
    kernels_.apply_epilogue({.epilogue = &epilogue_,
                             .sums = sums,
                             .sums_pitch = 0,
                             .per_channel = table_.from(0),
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
  ChannelTable<Acc> table_;  // repeated for each pixel
};

}  // namespace jaxconv::cpu
