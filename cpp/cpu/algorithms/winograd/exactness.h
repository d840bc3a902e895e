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
  BlankWindows(const Winograd& plan, int64_t channels) : channels_(channels) {
    const Dims& dims = plan.correlation.dims;
    const Coordinates window = plan.each(&TiledAxis::window);
    const Coordinates pitches = row_major_pitches(window, 1);
    const Coordinates phases = dims.each(&Dim::target_step);
    const Coordinates phase_pitches = row_major_pitches(phases, 1);
    const auto sum_over_axes = [](const Coordinates& at, const auto& term) {
      int64_t sum = 0;
      for (int i = 0; i < kAxes; ++i) sum += term(i, at[i]);
      return sum;
    };

    is_blank_.resize(volume(window));
    taps_.resize(volume(phases));
    for_each_point(dims.each(&Dim::taps), [&](const Coordinates& at) {
      const auto phase = [&](int i, int64_t tap) { return dims[i].phase(tap) * phase_pitches[i]; };
      const auto pixel = [&](int i, int64_t tap) {
        return plan.axis(i).in_window(tap) * pitches[i];
      };
      taps_[sum_over_axes(at, phase)].push_back(sum_over_axes(at, pixel));
    });
    for_each_point(plan.each(&TiledAxis::targets), [&](const Coordinates& at) {
      const auto phase = [&](int i, int64_t n) { return n % phases[i] * phase_pitches[i]; };
      const auto origin = [&](int i, int64_t n) {
        return n / phases[i] * dims[i].source_step() * pitches[i];
      };
      outputs_.push_back({sum_over_axes(at, origin), sum_over_axes(at, phase)});
    });

    // Probes lie a shortest window apart, and keep away from the edge, which is often padding.
    Coordinates gaps{};
    Coordinates counts{};
    for (int i = 0; i < kAxes; ++i) {
      gaps[i] = dims[i].taps() / phases[i];
      counts[i] = window[i] / gaps[i];
    }
    for_each_point(counts, [&](const Coordinates& at) {
      probes_.push_back(sum_over_axes(at, [&](int i, int64_t n) {
        return std::min((n + 1) * gaps[i] - 1, window[i] - gaps[i]) * pitches[i];
      }));
    });
  }

  // `pixels` points to the channels of each pixel that the tile reads.
  OutputMask find(const Acc* const* pixels) {
    if (std::ranges::none_of(probes_, [&](int64_t at) { return all_zero(pixels[at]); })) return 0;
    for (size_t at = 0; at < is_blank_.size(); ++at) is_blank_[at] = all_zero(pixels[at]);
    OutputMask mask = 0;
    for (size_t n = 0; n < outputs_.size(); ++n) {
      const auto blank = [&](int64_t tap) { return is_blank_[outputs_[n].origin + tap] != 0; };
      mask |= OutputMask{std::ranges::all_of(taps_[outputs_[n].phase], blank)} << n;
    }
    return mask;
  }

 private:
  struct Output {
    int64_t origin;  // of its window
    int64_t phase;
  };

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
  std::vector<Output> outputs_;
  std::vector<std::vector<int64_t>> taps_;  // of each phase, as pixels past an origin
  std::vector<int64_t> probes_;             // every window holds one of these
  std::vector<uint8_t> is_blank_;
};

}  // namespace jaxconv::cpu
