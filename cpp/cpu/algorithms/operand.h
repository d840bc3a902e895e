// One replica of an image that a pass reads.
#pragma once

#include "core/problem.h"

namespace jaxconv::cpu {

inline int32_t four_times(int8_t byte) {
  return static_cast<int32_t>(0x01010101U * static_cast<uint8_t>(byte));
}

// The byte that would stand for the fill, if x held it.
inline int8_t stored_padding(const Fill& fill) {
  const int8_t value = fill.value ? *static_cast<const int8_t*>(fill.value) : int8_t{0};
  return static_cast<int8_t>(fill.is_unsigned ? value ^ INT8_MIN : value);
}

// Where the pixels of an image with packed terms lie, if they are not whole words side by side.
// They may overlap, and reach into the padding at the ends of their row.
struct ByteRuns {
  int64_t bytes = 0;  // of a pixel, or 0 if it is as usual
  int64_t step = 0;
  int64_t first = 0;  // in its row
  int64_t per_row = 0;
  int64_t row_bytes = 0;
};

struct Operand {
  const void* data;
  DType type;
  int64_t channels;
  ByteRuns runs = {};

  // The first pixels of each sample may lie apart, in the `front`.
  const void* front = nullptr;
  int64_t front_pixels = 0;
  int64_t sample_pixels = 0;

  // See Fill.
  bool is_unsigned = false;
  int8_t padding = 0;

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

  // As the call's first operand.
  Operand completed_by(const Call& call) const {
    return completed_by(call, call.problem.axes[2].input);
  }

  // Likewise, with that many pixels in a row.
  Operand completed_by(const Call& call, int64_t width) const {
    const Axis* axes = call.problem.axes;
    const int64_t frame = axes[1].input * width;
    Operand whole = *this;
    whole.front = call.front.data;
    whole.front_pixels = call.front.frames * frame;
    whole.sample_pixels = axes[0].input * frame;
    whole.is_unsigned = call.fill.is_unsigned;
    whole.padding = stored_padding(call.fill);
    return whole;
  }

  // An element of a halo that holds this byte, either widened or packed four times.
  int32_t element_of(int8_t byte) const { return type == DType::kInt8 ? byte : four_times(byte); }
};

}  // namespace jaxconv::cpu
