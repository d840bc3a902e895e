// The source pixels that a region reads, copied with their padding in the accumulator's type.
//
// Every position then finds its taps at the same offsets, so the register tile knows no borders.
#pragma once

#include <algorithm>

#include "cpu/algorithms/byte_runs.h"
#include "cpu/algorithms/operand.h"
#include "cpu/kernels/kernels.h"
#include "cpu/support/correlation.h"

namespace jaxconv::cpu {

// The source channels that one pixel of a halo holds.
struct Channels {
  int64_t first = 0;
  int64_t count = 0;
  int64_t padded = 0;
  List<int64_t> picks;  // if not empty, offsets from `first`, with the greatest last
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

  // From a region's first position to its second.
  int64_t least_pitch() const {
    int axis = kAxes - 1;
    while (axis > 0 && region_[axis] == 1) --axis;
    return region_[axis] == 1 ? pitches_.back() : position_pitches_[axis];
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
    Filler<Acc>(*this, kernels, source, region, channels, memory).template walk<0>(0, 0);
    if (source.is_unsigned) kernels.flip_bits(memory, size_, source.element_of(INT8_MIN));
  }

 private:
  // Along one axis, slot i holds source pixel start + i * step, which exists for the slots
  // `inside`.
  struct Run {
    int64_t start;
    int64_t step;
    int64_t count;
    Range inside;
  };

  Run nth_run(int axis, const Region& region, int64_t n) const {
    const Dim& dim = dims_[axis];
    const bool per_tap = per_tap_[axis];
    const int64_t count = per_tap ? region.extents[axis] : span_of(dim, region.extents[axis]);
    const int64_t step = per_tap && count > 1 ? dim.source_step() : 1;
    const int64_t start =
        region.origin[axis] * dim.source_step() + (per_tap ? dim.offset(n) : dim.least_offset());
    const auto slots_before = [&](int64_t pixel) {
      const int64_t gap = std::max<int64_t>(pixel - start, 0);
      return std::min(count, step == 1 ? gap : ceil_div(gap, step));
    };
    return {start, step, count, {slots_before(0), slots_before(dim.source())}};
  }

  template <class Acc>
  class Filler {
   public:
    Filler(const Halo& halo, const Kernels<Acc>& kernels, const Operand& source,
           const Region& region, const Channels& channels, Acc* memory)
        : halo_(halo),
          kernels_(kernels),
          source_(source),
          region_(region),
          channels_(channels),
          memory_(memory),
          has_dense_rows_(!halo.per_tap_.back() && is_uniform(halo.dims_.back().axis.border) &&
                          (source.runs.bytes > 0 ||
                           (channels.picks.empty() && channels.count == source.channels &&
                            channels.count == halo.pitches_.back()))) {
      for (int i = 0; i < kAxes; ++i) first_runs_[i] = halo.nth_run(i, region, 0);
    }

    // `outer` indexes the source's axes before this one, and `offset` is their place in the halo.
    template <int kAxis>
    void walk(int64_t outer, int64_t offset) const {
      const Dim& dim = halo_.dims_[kAxis];
      const int64_t pitch = halo_.pitches_[kAxis];
      for (int64_t n = 0; n < (halo_.per_tap_[kAxis] ? dim.taps() : 1); ++n) {
        const Run run = n == 0 ? first_runs_[kAxis] : halo_.nth_run(kAxis, region_, n);
        const int64_t slots = offset + n * halo_.region_[kAxis] * pitch;
        for (const Range outside : {Range{0, run.inside.begin}, Range{run.inside.end, run.count}}) {
          if (is_uniform(dim.axis.border)) {
            clear(slots + outside.begin * pitch, outside.size() * pitch);
            continue;
          }
          for (int64_t i = outside.begin; i < outside.end; ++i) {
            const int64_t index = outer * dim.source() + dim.pixel_at(run.start + i * run.step);
            fill_slots<kAxis>(slots + i * pitch, index, 1, 1);
          }
        }
        if (run.inside.size() == 0) continue;
        fill_slots<kAxis>(slots + run.inside.begin * pitch,
                          outer * dim.source() + (run.start + run.inside.begin * run.step),
                          run.inside.size() > 1 ? run.step : 1, run.inside.size());
      }
    }

   private:
    static constexpr int64_t kShortRow = 256;

    // With `count` indices of the source along this axis, which are `step` apart.
    template <int kAxis>
    void fill_slots(int64_t offset, int64_t index, int64_t step, int64_t count) const {
      const int64_t pitch = halo_.pitches_[kAxis];
      if constexpr (kAxis == kAxes - 1) {
        copy(offset, pitch, index, step, count, channels_.count, channels_.padded);
      } else if (kAxis == kAxes - 2 && has_dense_rows_ && count > 1 &&
                 (pitch <= kShortRow || source_.runs.bytes > 0)) {
        fill_rectangle(offset, index, step, count);
      } else {
        for (int64_t i = 0; i < count; ++i) walk<kAxis + 1>(index + i * step, offset + i * pitch);
      }
    }

    // A call for each row would cost more than a short row's copy.
    void fill_rectangle(int64_t offset, int64_t row, int64_t step, int64_t rows) const {
      const Run& run = first_runs_.back();
      const int64_t pitch = halo_.pitches_[kAxes - 2];
      const int64_t width = halo_.dims_.back().source();
      const int64_t columns = run.inside.size() * channels_.count;
      if (run.inside.size() < run.count) clear(offset, rows * pitch);
      if (columns == 0) return;
      const int64_t pixel_pitch = halo_.pitches_.back();
      const int64_t pixel = row * width + run.start + run.inside.begin;
      offset += run.inside.begin * pixel_pitch;
      if (source_.runs.bytes > 0)
        return copy_runs(offset, pixel, {run.inside.size(), 1, pixel_pitch}, {rows, step, pitch});
      copy(offset, pitch, pixel, step * width, rows, columns, columns);
    }

    void copy(int64_t offset, int64_t pitch, int64_t pixel, int64_t step, int64_t rows,
              int64_t columns, int64_t padded_columns) const {
      const Operand::Place place = source_.place_of(pixel);
      if (source_.runs.bytes > 0) return copy_runs(offset, pixel, {rows, step, pitch}, {1, 0, 0});
      kernels_.copy({.source = place.array,
                     .type = source_.type,
                     .first = place.pixel * source_.channels + channels_.first,
                     .row_pitch = step * source_.channels,
                     .column_pitch = 1,
                     .picks = channels_.picks.empty() ? nullptr : channels_.picks.data(),
                     .target = memory_ + offset,
                     .target_pitch = pitch,
                     .rows = rows,
                     .columns = columns,
                     .padded_columns = padded_columns});
    }

    void copy_runs(int64_t offset, int64_t pixel, Pieces runs, Pieces rows) const {
      cpu::copy_runs(kernels_, source_, pixel, {channels_.first, channels_.first + channels_.count},
                     runs, rows, memory_ + offset);
    }

    void clear(int64_t offset, int64_t count) const {
      std::fill_n(memory_ + offset, count,
                  std::is_integral_v<Acc> ? source_.element_of(source_.padding) : Acc{0});
    }

    const Halo& halo_;
    const Kernels<Acc>& kernels_;
    const Operand& source_;
    const Region& region_;
    const Channels& channels_;
    Acc* memory_;
    bool has_dense_rows_;  // a row of the halo is a padded piece of one of the source
    std::array<Run, kAxes> first_runs_{};
  };

  Dims dims_;
  Coordinates region_;
  bool in_place_;
  std::array<bool, kAxes> per_tap_{};
  Coordinates pitches_{};
  Coordinates position_pitches_{};
  int64_t size_ = 0;
};

}  // namespace jaxconv::cpu
