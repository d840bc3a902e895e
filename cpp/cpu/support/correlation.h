// fprop and dgrad in one form, which gathers from a source into a target:
//
//   target[position * target_step + phase] =
//       sum over the taps of that phase of source[position * source_step + offset(tap)] * w[tap]
//
// fprop has one phase. dgrad has one per stride residue, so it never meets an inserted zero.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/borders.h"
#include "core/problem.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

// One axis of a correlation.
struct Dim {
  Axis axis;
  bool transposed = false;

  int64_t source() const { return transposed ? axis.output : axis.input; }
  int64_t target() const { return transposed ? axis.input : axis.output; }
  int64_t taps() const { return axis.kernel; }
  int64_t source_step() const { return transposed ? 1 : axis.stride; }
  int64_t target_step() const { return transposed ? axis.stride : 1; }
  int64_t positions() const { return ceil_div(target(), target_step()); }
  int64_t phases() const { return std::min(target_step(), target()); }

  int64_t phase(int64_t tap) const {
    return transposed ? (shift(tap) % axis.stride + axis.stride) % axis.stride : 0;
  }
  int64_t offset(int64_t tap) const {
    return transposed ? (phase(tap) - shift(tap)) / axis.stride : shift(tap);
  }
  int64_t least_offset() const { return offset(transposed ? axis.kernel - 1 : 0); }
  int64_t greatest_offset() const { return offset(transposed ? 0 : axis.kernel - 1); }
  int64_t pixel_at(int64_t at) const { return jaxconv::pixel_at(at, source(), axis.border); }
  bool reads_padding() const {
    return least_offset() < 0 || (positions() - 1) * source_step() + greatest_offset() >= source();
  }

  // The taps outside this range meet only zeros, at every position.
  Range live_taps() const {
    if (axis.border != Border::kZeros) return {0, axis.kernel};
    const int64_t last_window = (axis.output - 1) * axis.stride;
    const auto taps_before = [&](int64_t gap) {
      return std::min(axis.kernel, ceil_div(std::max<int64_t>(gap, 0), axis.dilation));
    };
    return {taps_before(axis.pad - last_window), taps_before(axis.pad + axis.input)};
  }

 private:
  int64_t shift(int64_t tap) const { return tap * axis.dilation - axis.pad; }
};

struct Dims : std::array<Dim, kAxes> {
  Coordinates each(int64_t (Dim::*property)() const) const {
    Coordinates values{};
    for (int i = 0; i < kAxes; ++i) values[i] = ((*this)[i].*property)();
    return values;
  }
};

// Axes that just visit each of these positions.
inline Dims pointwise_dims(const Coordinates& positions) {
  Dims dims;
  for (int i = 0; i < kAxes; ++i) dims[i] = {{.input = positions[i], .output = positions[i]}};
  return dims;
}

struct Correlation {
  Correlation() = default;
  Correlation(const Problem& problem, bool transposed)
      : groups(problem.groups),
        sources(transposed ? problem.group_outputs : problem.group_inputs),
        targets(transposed ? problem.group_inputs : problem.group_outputs),
        tap_pitch(problem.group_inputs * problem.outputs()),
        group_pitch(problem.group_outputs),
        row_pitch(problem.outputs()),
        source_pitch(transposed ? 1 : row_pitch),
        target_pitch(transposed ? row_pitch : 1),
        sources_last(transposed),
        flip(problem.flip) {
    dims[0] = {{.input = problem.batch, .output = problem.batch}};
    for (int i = 0; i < kTunedRank; ++i) dims[i + 1] = {problem.axes[i], transposed};
    taps = problem.taps();
    phases = volume(dims.each(&Dim::phases));
    positions = dims.each(&Dim::positions);
  }

  int64_t live_taps() const {
    int64_t count = 1;
    for (const Dim& dim : dims) count *= dim.live_taps().size();
    return count;
  }

  // For w as [*kernel, outputs, inputs], or with the taps last, and with one group.
  void transpose_filter(const Problem& problem) {
    const int64_t packed = sources_last ? source_pitch : source_pitch / row_pitch;
    sources_last = !sources_last;
    row_pitch = problem.inputs();
    source_pitch = packed * (sources_last ? 1 : row_pitch);
    target_pitch = sources_last ? row_pitch : 1;
    if (!problem.taps_last) return;
    tap_pitch = 1;
    for (int64_t* pitch : {&row_pitch, &source_pitch, &target_pitch}) *pitch *= taps;
  }

  // Where w holds a tap, counted in row-major order before any flip.
  int64_t filter_offset(int64_t tap) const { return (flip ? taps - 1 - tap : tap) * tap_pitch; }

  // Where a tap of w holds a target channel, counted over all groups.
  int64_t column_offset(int64_t column) const {
    return column / targets * group_pitch + column % targets * target_pitch;
  }

  Dims dims;
  Coordinates positions{};
  int64_t taps = 1;
  int64_t phases = 1;

  int64_t groups = 1;
  int64_t sources = 1;  // channels per group
  int64_t targets = 1;

  // Of w, in elements.
  int64_t tap_pitch = 1;
  int64_t group_pitch = 1;
  int64_t row_pitch = 1;  // the length of its last axis
  int64_t source_pitch = 1;
  int64_t target_pitch = 1;
  bool sources_last = false;  // w's last axis holds the sources, and not the targets
  bool flip = false;
};

}  // namespace jaxconv::cpu
