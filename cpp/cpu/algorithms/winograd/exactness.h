// Winograd mixes the pixels of a tile, so rounding noise appears where plain sums have none. These
// find the places where users would notice.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/algorithms/winograd/plan.h"

namespace jaxconv::cpu {

// Whether one replica counts, or has a mask in its filter. Ordinary weights show within a few
// elements that it does not.
bool needs_plain_sums(const Call& call);

// A bit for each output of a tile, in row-major order.
using OutputMask = uint64_t;

// Finds the outputs of a tile whose windows hold only zeros.
template <class Acc>
class BlankWindows {
 public:
  BlankWindows(const Winograd& plan, int64_t channels)
      : channels_(channels), is_blank_(plan.points()) {
    const Coordinates pitches = row_major_pitches(plan.window(), 1);
    const auto list = [&](const Coordinates& extents, std::vector<int64_t>& points, int64_t first) {
      for_each_point(extents,
                     [&](const Coordinates& at) { points.push_back(first + dot(at, pitches)); });
    };
    list(plan.tile, origins_, 0);
    list(plan.correlation.dims.each(&Dim::taps), taps_, 0);

    // Along an axis, pixel 2 is in the first three windows, and pixel 3 in the fourth.
    Coordinates first{};
    Coordinates counts{};
    for (int i = 0; i < kAxes; ++i) {
      first[i] = plan.tile[i] == 1 ? 0 : 2;
      counts[i] = ceil_div(plan.tile[i], 3);
    }
    list(counts, probes_, dot(first, pitches));
  }

  // `pixels` points to the channels of each pixel that the tile reads.
  OutputMask find(const Acc* const* pixels) {
    if (std::ranges::none_of(probes_, [&](int64_t at) { return all_zero(pixels[at]); })) return 0;
    for (size_t at = 0; at < is_blank_.size(); ++at) is_blank_[at] = all_zero(pixels[at]);
    OutputMask mask = 0;
    for (size_t output = 0; output < origins_.size(); ++output) {
      const auto blank = [&](int64_t tap) { return is_blank_[origins_[output] + tap] != 0; };
      mask |= OutputMask{std::ranges::all_of(taps_, blank)} << output;
    }
    return mask;
  }

 private:
  // A branch per channel would be a coin toss after a ReLU.
  bool all_zero(const Acc* pixel) const {
    constexpr int64_t kStep = 16;
    int nonzero = 0;
    int64_t at = 0;
    for (; at + kStep <= channels_ && nonzero == 0; at += kStep) {
      for (int64_t i = 0; i < kStep; ++i) nonzero += pixel[at + i] != 0;
    }
    return nonzero == 0 && std::all_of(pixel + at, pixel + channels_, [](Acc v) { return v == 0; });
  }

  int64_t channels_;
  std::vector<int64_t> origins_;  // of each output's window
  std::vector<int64_t> taps_;
  std::vector<int64_t> probes_;  // every window holds one of these
  std::vector<uint8_t> is_blank_;
};

}  // namespace jaxconv::cpu
