// A call's scale, bias and centre, where kernels can read them in whole vectors.
#pragma once

#include <algorithm>

#include "core/problem.h"
#include "cpu/kernels/kernels.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {

template <class Acc>
class ChannelTable {
 public:
  struct Run {
    int64_t channels;
  };

  // With all the channels, once. They are read in runs of that many, and need no copy if those are
  // whole vectors.
  ChannelTable(const Call& call, Run run)
      : ChannelTable(call, run.channels * int64_t{sizeof(Acc)} % kMaxVectorBytes == 0
                               ? 0
                               : call.problem.result_channels()) {
    if (size_ > 0) fill(0, size_);
  }
  explicit ChannelTable(const Call& call) : ChannelTable(call, Run{1}) {}

  // It has yet to be filled.
  ChannelTable(const Call& call, int64_t size)
      : given_{static_cast<const Acc*>(call.epilogue.scale),
               static_cast<const Acc*>(call.epilogue.bias),
               static_cast<const Acc*>(call.epilogue.centre)},
        size_(size),
        pitch_(size + kMaxVectorBytes / int64_t{sizeof(Acc)}),
        memory_((given_.scale || given_.bias) && size > 0 ? AlignedArray<Acc>(3 * pitch_)
                                                          : AlignedArray<Acc>()) {}

  // With `count` channels from `first` on, again and again.
  void fill(int64_t first, int64_t count) {
    const auto repeat = [&](const Acc* from, Acc* to) {
      std::copy_n(from + first, count, to);
      for (int64_t done = count; done < size_; done *= 2) {
        std::copy_n(to, std::min(done, size_ - done), to + done);
      }
      std::fill(to + size_, to + pitch_, Acc{0});
    };
    if (given_.scale) repeat(given_.scale, memory_.data());
    if (given_.bias) repeat(given_.bias, memory_.data() + pitch_);
    if (given_.centre) repeat(given_.centre, memory_.data() + 2 * pitch_);
  }

  PerChannel<Acc> from(int64_t index) const {
    const auto of = [&](const Acc* given, int row) -> const Acc* {
      if (!given) return nullptr;
      return (size_ == 0 ? given : memory_.data() + row * pitch_) + index;
    };
    return {of(given_.scale, 0), of(given_.bias, 1), of(given_.centre, 2)};
  }

 private:
  PerChannel<Acc> given_;
  int64_t size_;
  int64_t pitch_;
  AlignedArray<Acc> memory_;
};

}  // namespace jaxconv::cpu
