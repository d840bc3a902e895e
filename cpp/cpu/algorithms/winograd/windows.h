// Which of a tile's source pixels each of its outputs reads, in fprop and dgrad.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/algorithms/winograd/plan.h"

namespace jaxconv::cpu {

// A bit for each output of a tile, in row-major order.
using OutputMask = uint64_t;

struct TileWindows {
  struct Output {
    int64_t origin;  // of its window
    int64_t phase;
  };

  struct Tap {
    int64_t pixel;  // past a window's origin
    int64_t number;
  };

  explicit TileWindows(const Winograd& plan) {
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

    pixels = volume(window);
    taps.resize(volume(phases));
    int64_t number = 0;
    for_each_point(dims.each(&Dim::taps), [&](const Coordinates& at) {
      const auto phase = [&](int i, int64_t tap) { return dims[i].phase(tap) * phase_pitches[i]; };
      const auto pixel = [&](int i, int64_t tap) {
        return plan.axis(i).in_window(tap) * pitches[i];
      };
      taps[sum_over_axes(at, phase)].push_back({sum_over_axes(at, pixel), number++});
    });
    for_each_point(plan.each(&TiledAxis::targets), [&](const Coordinates& at) {
      const auto phase = [&](int i, int64_t n) { return n % phases[i] * phase_pitches[i]; };
      const auto origin = [&](int i, int64_t n) {
        return n / phases[i] * dims[i].source_step() * pitches[i];
      };
      outputs.push_back({sum_over_axes(at, origin), sum_over_axes(at, phase)});
    });

    // Probes lie a shortest window apart, and keep away from the edge, which is often padding.
    const Coordinates gaps = plan.each(&TiledAxis::shortest_window);
    const Coordinates counts = plan.each(&TiledAxis::probes);
    for_each_point(counts, [&](const Coordinates& at) {
      probes.push_back(sum_over_axes(at, [&](int i, int64_t n) {
        return std::min((n + 1) * gaps[i] - 1, window[i] - gaps[i]) * pitches[i];
      }));
    });

    readers.resize(pixels);
    for (size_t n = 0; n < outputs.size(); ++n) {
      for (const Tap& tap : taps[outputs[n].phase])
        readers[outputs[n].origin + tap.pixel] |= OutputMask{1} << n;
    }
    OutputMask left = all_outputs();
    for (const int64_t probe : probes) left &= ~served.emplace_back(readers[probe] & left);
  }

  OutputMask all_outputs() const { return ~OutputMask{0} >> (64 - outputs.size()); }

  int64_t pixels;
  List<Output> outputs;
  List<List<Tap>> taps;      // of each phase
  List<int64_t> probes;      // every window holds one of these pixels
  List<OutputMask> readers;  // of each pixel
  List<OutputMask> served;   // for each probe, the outputs whose first probe it is
};

}  // namespace jaxconv::cpu
