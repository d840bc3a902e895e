// One replica of an image that a pass reads.
#pragma once

#include "core/problem.h"

namespace jaxconv::cpu {

struct Operand {
  const void* data;
  DType type;
  int64_t channels;
  int64_t missing_bytes = 0;  // of a pixel's last channel, if each packs several terms

  // The first pixels of each sample may lie apart, in the `front`.
  const void* front = nullptr;
  int64_t front_pixels = 0;
  int64_t sample_pixels = 0;

  struct Place {
    const void* array;
    int64_t pixel;
  };

  bool is_in_front(int64_t pixel) const {
    return front_pixels > 0 && pixel % sample_pixels < front_pixels;
  }

  // The later pixels of its frame follow it there.
  Place place_of(int64_t pixel) const {
    if (front_pixels == 0) return {data, pixel};
    const int64_t sample = pixel / sample_pixels;
    const int64_t within = pixel % sample_pixels;
    if (within < front_pixels) return {front, sample * front_pixels + within};
    return {data, pixel - (sample + 1) * front_pixels};
  }

  // For the call's first operand.
  Operand with_front_of(const Call& call) const {
    const Axis* axes = call.problem.axes;
    const int64_t frame = axes[1].input * axes[2].input;
    return {data,
            type,
            channels,
            missing_bytes,
            call.front.data,
            call.front.frames * frame,
            axes[0].input * frame};
  }
};

}  // namespace jaxconv::cpu
