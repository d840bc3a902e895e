// The stride residue that a block works on. See Geometry.
#pragma once

#include <ptx.cuh>

#include "cuda/planning/geometry.h"

namespace jaxconv::cuda {

struct Position {
  int sample;
  int at[kTunedRank];
};

JAXCONV_DEVICE bool within(int coordinate, int extent) {
  return static_cast<unsigned>(coordinate) < static_cast<unsigned>(extent);
}

JAXCONV_DEVICE Position nth_position(const Geometry& geometry, int index) {
  Position position;
  JAXCONV_UNROLL
  for (int i = kTunedRank - 1; i >= 0; --i) position.at[i] = geometry.axes[i].positions.pop(index);
  position.sample = index;
  return position;
}

class Phase {
 public:
  JAXCONV_DEVICE Phase(const Geometry& geometry, int index) : geometry_(geometry) {
    JAXCONV_UNROLL
    for (int i = kTunedRank - 1; i >= 0; --i) at_[i] = geometry.axes[i].phases.pop(index);
  }

  // The only one of fprop and wgrad.
  JAXCONV_DEVICE explicit Phase(const Geometry& geometry) : geometry_(geometry), at_{} {}

  JAXCONV_DEVICE int index() const {
    return (at_[0] * geometry_.axes[1].phases.value + at_[1]) * geometry_.axes[2].phases.value +
           at_[2];
  }

  JAXCONV_DEVICE const Divisor& taps(int axis) const { return table(axis).count; }
  JAXCONV_DEVICE int tap_count() const { return taps(0).value * taps(1).value * taps(2).value; }

  // Of this phase's tap j along an axis.
  JAXCONV_DEVICE int offset(int axis, int j) const {
    return table(axis).offset + j * geometry_.axes[axis].offset_step;
  }
  JAXCONV_DEVICE int filter_tap(int axis, int j) const {
    return table(axis).first + j * geometry_.axes[axis].tap_step;
  }

  // In row-major order over w's kernel axes.
  JAXCONV_DEVICE int filter_tap(const int (&j)[kTunedRank]) const {
    int tap = 0;
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i) tap = tap * geometry_.axes[i].kernel + filter_tap(i, j[i]);
    return tap;
  }

  JAXCONV_DEVICE int target_coordinate(int axis, const Position& position) const {
    return position.at[axis] * geometry_.axes[axis].target_step + at_[axis];
  }

  // The target's pixel for a position, or -1 if it has none in this phase.
  JAXCONV_DEVICE int target_pixel(const Position& position) const {
    bool exists = position.sample < geometry_.batch;
    auto pixel = static_cast<unsigned>(position.sample);
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i) {
      const Slide& axis = geometry_.axes[i];
      const int coordinate = target_coordinate(i, position);
      exists &= coordinate < axis.target;
      pixel = pixel * axis.target + coordinate;
    }
    return exists ? static_cast<int>(pixel) : -1;
  }

 private:
  JAXCONV_DEVICE const Taps& table(int axis) const { return geometry_.axes[axis].taps[at_[axis]]; }

  const Geometry& geometry_;
  int at_[kTunedRank];
};

}  // namespace jaxconv::cuda
