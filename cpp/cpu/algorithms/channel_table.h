// What a call's epilogue has for each channel, where kernels can read it in whole vectors.
#pragma once

#include <algorithm>
#include <optional>
#include <type_traits>

#include "core/problem.h"
#include "cpu/algorithms/rescaling_table.h"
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
        pitch_(size + kMaxVectorBytes / int64_t{sizeof(Acc)}) {
    if ((given_.scale || given_.bias) && size > 0) memory_ = AlignedArray<Acc>(3 * pitch_);
    if (std::is_integral_v<Acc> && call.epilogue.type != DType::kInt32)
      rescaling_.emplace(call.epilogue.rescaling, size);
  }

  // With `count` channels from `first` on, again and again.
  void fill(int64_t first, int64_t count) {
    const auto repeat = [&]<class T>(const T* from, T* to) -> const T* {
      if (!from) return nullptr;
      std::copy_n(from + first, count, to);
      for (int64_t done = count; done < size_; done *= 2) {
        std::copy_n(to, std::min(done, size_ - done), to + done);
      }
      std::fill(to + size_, to + pitch_, T{0});
      return to;
    };
    if (Acc* const rows = memory_.data()) {
      copies_ = {repeat(given_.scale, rows), repeat(given_.bias, rows + pitch_),
                 repeat(given_.centre, rows + 2 * pitch_)};
    }
    if (rescaling_) rescaling_->copy_rows(repeat);
  }

  PerChannel<Acc> from(int64_t index) const {
    const PerChannel<Acc>& rows = size_ == 0 ? given_ : copies_;
    const auto of = [&](const Acc* row) { return row ? row + index : nullptr; };
    return {of(rows.scale), of(rows.bias), of(rows.centre),
            rescaling_ ? &rescaling_->rescaling() : nullptr, index};
  }

 private:
  PerChannel<Acc> given_;
  int64_t size_;
  int64_t pitch_;
  AlignedArray<Acc> memory_;
  PerChannel<Acc> copies_;
  std::optional<RescalingTable> rescaling_;
};

}  // namespace jaxconv::cpu
