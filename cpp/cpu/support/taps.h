// The taps of a correlation, listed by phase.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/support/correlation.h"

namespace jaxconv::cpu {

struct Tap {
  int64_t phase;  // in row-major order
  int64_t index;
  Coordinates at;
};

// Leaves out taps whose phase lies beyond a target that is shorter than its step.
inline List<Tap> taps_by_phase(const Dims& dims) {
  const Coordinates kernel = dims.each(&Dim::taps);
  const Coordinates phases = dims.each(&Dim::phases);
  List<Tap> taps;
  taps.reserve(volume(kernel));
  int64_t index = 0;
  for_each_point(kernel, [&](const Coordinates& at) {
    Tap tap{0, index++, at};
    for (int i = 0; i < kAxes; ++i) {
      const int64_t phase = dims[i].phase(at[i]);
      if (phase >= phases[i]) return;
      tap.phase = tap.phase * phases[i] + phase;
    }
    taps.push_back(tap);
  });
  if (volume(phases) > 1)
    std::ranges::sort(taps, {}, [](const Tap& tap) { return std::pair(tap.phase, tap.index); });
  return taps;
}

inline List<Tap> live_taps_by_phase(const Dims& dims) {
  List<Tap> taps = taps_by_phase(dims);
  for (int i = 0; i < kAxes; ++i) {
    const Range live = dims[i].live_taps();
    std::erase_if(taps,
                  [&](const Tap& tap) { return tap.at[i] < live.begin || tap.at[i] >= live.end; });
  }
  return taps;
}

inline Range taps_of(const List<Tap>& taps, int64_t phase) {
  const auto found = std::ranges::equal_range(taps, phase, {}, &Tap::phase);
  return {found.begin() - taps.begin(), found.end() - taps.begin()};
}

}  // namespace jaxconv::cpu
