// Winograd mixes the pixels of a tile, so every output has a rounding error in proportion to the
// tile's largest pixel, where a plain sum's goes by its own window. These find the places where
// that would break a promise.
//
// As a share of the largest pixel times the sum of the weights' magnitudes, the error reaches
// 1.5e-6 if all terms have one sign, and 6e-6 * sqrt(largest weight / that sum) otherwise. The
// two limits below keep both under 1e-5 of the same figure for the output's own window.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/algorithms/winograd/windows.h"

namespace jaxconv::cpu {

inline constexpr int kMaxSpread = 4;       // a tile's largest pixel over a window's
inline constexpr int kMinWeightShare = 6;  // the sum of an output's weights over the largest

// Whether one replica counts, or has a mask in its filter. Ordinary weights show within a few
// elements that it does not.
bool needs_plain_sums(const Call& call);

// Whether so many of a few sampled tiles need plain sums that another algorithm is faster.
template <class Acc>
bool is_mostly_rough(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels);

// Within this range, no transform or product overflows or comes near the subnormal numbers.
template <class Acc>
bool is_moderate(Acc magnitude) {
  return magnitude >= Acc{0x1p-70} && magnitude <= Acc{0x1p50};
}

// From the sums and the maxima of the weights' magnitudes, for each output channel.
template <class Acc>
bool suits_winograd(const Acc* totals, const Acc* largest, int64_t count) {
  bool suits = true;
  for (int64_t i = 0; i < count; ++i) {
    const bool is_even = totals[i] >= kMinWeightShare * largest[i] && is_moderate(largest[i]);
    suits &= is_even || largest[i] == 0;
  }
  return suits;
}

// The outputs of a tile that Winograd's sums do not serve.
struct Exceptions {
  OutputMask blank = 0;  // their windows hold only zeros
  OutputMask rough = 0;  // they need plain sums
};

// For one thread.
template <class Acc>
class TileInspector {
 public:
  TileInspector(const Winograd& plan, const TileWindows& windows, const Kernels<Acc>& kernels)
      : windows_(windows),
        kernels_(kernels),
        targets_(plan, false),
        channels_(plan.correlation.sources),
        sizes_(windows.pixels) {}

  // `pixels` points to the channels of each pixel that the tile reads.
  Exceptions inspect(int64_t tile, const Acc* const* pixels) {
    const Acc top = kernels_.largest(pixels, windows_.pixels, channels_);
    const bool is_safe = is_moderate(top);
    const auto keeps_up = [&](Acc size) { return is_safe && kMaxSpread * size >= top; };
    const auto size_of = [&](int64_t at) { return kernels_.largest(pixels + at, 1, channels_); };
    if (top == 0) return {.blank = ~OutputMask{0} >> (64 - windows_.outputs.size())};
    if (std::ranges::all_of(windows_.probes, keeps_up, size_of)) return {};

    for (int64_t at = 0; at < windows_.pixels; ++at) sizes_[at] = size_of(at);
    Exceptions found;
    for (size_t n = 0; n < windows_.outputs.size(); ++n) {
      const auto [origin, phase] = windows_.outputs[n];
      Acc size = 0;
      bool has_nan = false;  // then any algorithm gives NaN
      for (const TileWindows::Tap& tap : windows_.taps[phase]) {
        size = std::max(size, sizes_[origin + tap.pixel]);
        has_nan |= std::isnan(sizes_[origin + tap.pixel]);
      }
      if (!has_nan && !keeps_up(size))
        (size == 0 ? found.blank : found.rough) |= OutputMask{1} << n;
    }
    if (found.rough != 0) found.rough &= targets_.mask_of(tile);
    return found;
  }

 private:
  const TileWindows& windows_;
  const Kernels<Acc>& kernels_;
  TileFinder targets_;
  int64_t channels_;
  std::vector<Acc> sizes_;  // of each pixel
};

}  // namespace jaxconv::cpu
