// The matrices of the implicit GEMM, none of which exists in memory as such.
//
// Each is indexed by (row, column), with neighbouring columns adjacent in memory within a run of
// `access` of them. An element's place comes apart into a part per row and a part per column, so
// that a thread works out each part once.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/phase.cuh"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

// The element is data[line * pitch + offset], and the offset depends on the column alone.
struct Place {
  int line;
  int offset;
  bool exists;  // or else the element is zero
};

// x or dy: a row per position, and a column per (tap, channel of the group).
template <class T>
struct Windows {
  // Pixels are counted modulo 2^32, which is right wherever the coordinates are inside.
  struct Part {
    int at[kTunedRank];
    unsigned pixel;
    int channel;
  };
  using Row = Part;
  using Column = Part;

  JAXCONV_DEVICE Row row(int index) const {
    const Position position = nth_position(geometry, index);
    Row row{.at = {}, .pixel = static_cast<unsigned>(position.sample), .channel = 0};
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i) {
      row.at[i] = position.at[i] * geometry.axes[i].source_step;
      row.pixel = row.pixel * geometry.axes[i].source + row.at[i];
    }
    if (index >= geometry.positions) row.at[0] = kFarOutside;
    return row;
  }

  JAXCONV_DEVICE Column column(int index) const {
    const bool exists = index < phase.tap_count() * geometry.sources.value;
    Column column{.at = {}, .pixel = 0, .channel = geometry.sources.pop(index)};
    JAXCONV_UNROLL
    for (int i = kTunedRank - 1; i >= 0; --i)
      column.at[i] = phase.offset(i, phase.taps(i).pop(index));
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i)
      column.pixel = column.pixel * geometry.axes[i].source + column.at[i];
    if (!exists) column.at[1] = kFarOutside;
    return column;
  }

  JAXCONV_DEVICE Place place(const Row& row, const Column& column) const {
    bool exists = true;
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i)
      exists &= within(row.at[i] + column.at[i], geometry.axes[i].source);
    return {static_cast<int>(row.pixel + column.pixel), column.channel, exists};
  }

  // The columns from this one on that differ only in their offset.
  JAXCONV_DEVICE int run_from(const Column& column) const {
    return geometry.sources.value - column.channel;
  }

  static constexpr int kFarOutside = -(1 << 30);

  const T* data;
  int access;
  int pitch;
  const Geometry& geometry;
  const Phase& phase;
};

// fprop's w, with a row per (tap, input channel); and wgrad's dy, with a row per pixel.
template <class T>
struct Matrix {
  using Row = int;
  using Column = int;

  JAXCONV_DEVICE Row row(int index) const { return index; }
  JAXCONV_DEVICE Column column(int index) const { return index; }
  JAXCONV_DEVICE Place place(Row row, Column column) const {
    return {row, column, row < rows && column < columns};
  }

  const T* data;
  int access;
  int pitch;
  int rows;
  int columns;
};

// dgrad's w: a row per input channel of the group, and a column per (tap, output channel).
template <class T>
struct TransposedFilter {
  using Row = int;
  struct Column {
    int tap_start;  // an index into w, or negative
    int channel;
  };

  JAXCONV_DEVICE Row row(int index) const { return index; }

  JAXCONV_DEVICE Column column(int index) const {
    const int channel = geometry.sources.pop(index);
    if (index >= phase.tap_count()) return {-1, channel};
    int tap[kTunedRank];
    JAXCONV_UNROLL
    for (int i = kTunedRank - 1; i >= 0; --i) tap[i] = phase.taps(i).pop(index);
    return {phase.filter_tap(tap) * geometry.targets.value * geometry.filter_columns, channel};
  }

  JAXCONV_DEVICE Place place(Row row, const Column& column) const {
    const bool exists = row < geometry.targets.value && column.tap_start >= 0;
    return {row, (column.tap_start < 0 ? 0 : column.tap_start) + column.channel, exists};
  }

  JAXCONV_DEVICE int run_from(const Column& column) const {
    return geometry.sources.value - column.channel;
  }

  const T* data;
  int access;
  int pitch;
  const Geometry& geometry;
  const Phase& phase;
};

}  // namespace jaxconv::cuda
