// im2col's unfolded matrix: the windows of a region, copied out of its halo one per row.
#pragma once

#include <numeric>
#include <span>

#include "cpu/kernels/kernels.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

class UnfoldedLayout {
 public:
  // Taps that follow each other in the halo are moved as one run.
  UnfoldedLayout(const List<int64_t>& tap_offsets, int64_t channels, int64_t pitch)
      : pitch_(pitch) {
    const auto follows = [&](size_t tap) {
      return tap_offsets[tap] == tap_offsets[tap - 1] + channels;
    };
    size_t taps = tap_offsets.size();
    for (size_t tap = 1; tap < tap_offsets.size(); ++tap) {
      if (!follows(tap)) taps = std::gcd(taps, tap);
    }
    for (size_t tap = 0; tap < tap_offsets.size(); tap += taps) runs_.push_back(tap_offsets[tap]);
    length_ = static_cast<int64_t>(taps) * channels;
  }

  // `rows` holds the offset of each window in the halo.
  template <class Acc>
  Windows<Acc> windows(Acc* halo, std::span<const int64_t> rows, Acc* unfolded) const {
    return {halo,         unfolded,          pitch_, rows.data(), std::ssize(rows),
            runs_.data(), std::ssize(runs_), length_};
  }

 private:
  int64_t pitch_;
  List<int64_t> runs_;
  int64_t length_;
};

}  // namespace jaxconv::cpu
