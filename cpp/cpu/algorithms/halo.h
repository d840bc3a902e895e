// The source pixels that a region reads, copied with their padding in the accumulator's type.
//
// Every position then finds its taps at the same offsets, so the register tile knows no borders.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels/kernels.h"
#include "cpu/planning/correlation.h"

namespace jaxconv::cpu {

// One replica of an operand.
struct Operand {
  const void* data;
  DType type;
  int64_t channels;
};

// The source channels that one pixel of a halo holds.
struct Channels {
  int64_t first = 0;
  int64_t count = 0;
  int64_t padded = 0;
  std::vector<int64_t> picks;  // if not empty, offsets from `first`, with the greatest last
};

// Along an axis, a halo holds either the whole span that the region covers or, where strides and
// dilation leave that mostly unread, one run of pixels per tap. So it never outgrows region * taps.
inline int64_t span_of(const Dim& dim, int64_t positions) {
  return (positions - 1) * dim.source_step() + dim.greatest_offset() - dim.least_offset() + 1;
}

inline int64_t slots_for(const Dim& dim, int64_t positions) {
  return std::min(span_of(dim, positions), positions * dim.taps());
}

class Halo {
 public:
  // An in-place halo is a view of the source, whose pixels are `pixel_pitch` apart.
  Halo(const Dims& dims, const Coordinates& region, int64_t pixel_pitch, bool in_place = false)
      : dims_(dims), region_(region), in_place_(in_place) {
    Coordinates slots{};
    for (int i = 0; i < kAxes; ++i) {
      slots[i] = in_place ? dims[i].source() : slots_for(dims[i], region[i]);
      per_tap_[i] = !in_place && slots[i] < span_of(dims[i], region[i]);
    }
    // Rows of whole strides can be split into planes.
    if (!in_place && !per_tap_.back() && region.back() > 1) {
      slots.back() = round_up(slots.back(), dims.back().source_step());
    }
    pitches_ = row_major_pitches(slots, pixel_pitch);
    size_ = in_place ? 0 : slots[0] * pitches_[0];
    for (int i = 0; i < kAxes; ++i) {
      const bool moves = dims[i].positions() > 1;  // or else a huge stride could overflow
      position_pitches_[i] = pitches_[i] * (per_tap_[i] || !moves ? 1 : dims[i].source_step());
    }
  }

  int64_t size() const { return size_; }
  int64_t position_offset(const Coordinates& position) const {
    return dot(position, position_pitches_);
  }

  int64_t tap_offset(const Coordinates& tap) const {
    Coordinates slot{};
    for (int i = 0; i < kAxes; ++i) {
      const int64_t origin = in_place_ ? 0 : dims_[i].least_offset();
      slot[i] = per_tap_[i] ? tap[i] * region_[i] : dims_[i].offset(tap[i]) - origin;
    }
    return dot(slot, pitches_);
  }

  template <class Acc>
  void fill(const Kernels<Acc>& kernels, const Operand& source, const Region& region,
            const Channels& channels, Acc* memory) const {
    const auto copy = [&](int64_t at, int64_t pixel, int64_t step, int64_t count) {
      kernels.copy({.source = source.data,
                    .type = source.type,
                    .first = pixel * source.channels + channels.first,
                    .row_pitch = step * source.channels,
                    .column_pitch = 1,
                    .picks = channels.picks.empty() ? nullptr : channels.picks.data(),
                    .target = memory + at,
                    .target_pitch = pitches_.back(),
                    .rows = count,
                    .columns = channels.count,
                    .padded_columns = channels.padded});
    };
    const auto clear = [&](int64_t at, int64_t count) { std::fill_n(memory + at, count, Acc{0}); };
    walk<0>(region, 0, 0, copy, clear);
  }

 private:
  // Calls pixels(halo offset, first pixel, step, count) for each row of source pixels, and
  // padding(halo offset, elements) between them. `outer` indexes the axes before this one.
  template <int kAxis, class Pixels, class Padding>
  void walk(const Region& region, int64_t outer, int64_t offset, const Pixels& pixels,
            const Padding& padding) const {
    const Dim& dim = dims_[kAxis];
    const int64_t pitch = pitches_[kAxis];
    const bool per_tap = per_tap_[kAxis];
    const int64_t count = per_tap ? region.extents[kAxis] : span_of(dim, region.extents[kAxis]);
    const int64_t step = per_tap && count > 1 ? dim.source_step() : 1;

    for (int64_t run = 0; run < (per_tap ? dim.taps() : 1); ++run) {
      // Slot i of the run holds source pixel start + i * step, which exists from `begin` to `end`.
      const int64_t start = region.origin[kAxis] * dim.source_step() +
                            (per_tap ? dim.offset(run) : dim.least_offset());
      const auto slots_before = [&](int64_t pixel) {
        const int64_t gap = std::max<int64_t>(pixel - start, 0);
        return std::min(count, step == 1 ? gap : ceil_div(gap, step));
      };
      const int64_t begin = slots_before(0);
      const int64_t end = slots_before(dim.source());
      const int64_t slots = offset + run * region_[kAxis] * pitch;
      for (const Range outside : {Range{0, begin}, Range{end, count}}) {
        if (dim.border == Border::kZeros) {
          padding(slots + outside.begin * pitch, outside.size() * pitch);
          continue;
        }
        for (int64_t i = outside.begin; i < outside.end; ++i) {
          const int64_t pixel = outer * dim.source() + dim.pixel_at(start + i * step);
          if constexpr (kAxis + 1 < kAxes) {
            walk<kAxis + 1>(region, pixel, slots + i * pitch, pixels, padding);
          } else {
            pixels(slots + i * pitch, pixel, 1, 1);
          }
        }
      }
      if (begin == end) continue;

      const int64_t pixel = outer * dim.source() + (start + begin * step);
      if constexpr (kAxis + 1 < kAxes) {
        for (int64_t i = begin; i < end; ++i) {
          walk<kAxis + 1>(region, pixel + (i - begin) * step, slots + i * pitch, pixels, padding);
        }
      } else {
        pixels(slots + begin * pitch, pixel, end - begin > 1 ? step : 1, end - begin);
      }
    }
  }

  Dims dims_;
  Coordinates region_;
  bool in_place_;
  std::array<bool, kAxes> per_tap_{};
  Coordinates pitches_{};
  Coordinates position_pitches_{};
  int64_t size_ = 0;
};

}  // namespace jaxconv::cpu
