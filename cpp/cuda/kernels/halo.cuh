// One tile of a halo kernel, and the copies that stage its pixels. See halo.h.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/phase.cuh"
#include "cuda/planning/halo.h"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

// Pixel n of a staged axis is the array's pixel first + n * step. Outside [0, end) it is zero.
struct Lattice {
  int first;
  int step;
  int end;

  JAXCONV_DEVICE int at(int n) const { return first + n * step; }
  JAXCONV_DEVICE bool holds(int n) const { return within(at(n), end); }
};

// The part of an array that a block stages.
template <class T>
struct Region {
  const T* data;  // from the first channel that is wanted
  int channels;   // per pixel of the array
  int width;      // elements from there that exist. They may run on into the next pixels.
  int batch;
  int sample;
  int extents[kTunedRank];
  Lattice axes[kTunedRank];
};

class Tile {
 public:
  JAXCONV_DEVICE Tile(const Geometry& geometry, const Halo& halo, int index)
      : geometry_(geometry), halo_(halo) {
    JAXCONV_UNROLL
    for (int i = kTunedRank - 1; i >= 0; --i) {
      const HaloAxis& axis = halo.axes[i];
      first_.at[i] = axis.classes.pop(index);
      first_.at[i] += axis.tiles.pop(index) * axis.tile.value * axis.classes.value;
    }
    first_.sample = index * halo.samples;
  }

  // Coordinates within the tile, in row-major order.
  JAXCONV_DEVICE static Position nth_local(const Halo& halo, int index) {
    Position local;
    JAXCONV_UNROLL
    for (int i = kTunedRank - 1; i >= 0; --i) local.at[i] = halo.axes[i].tile.pop(index);
    local.sample = index;
    return local;
  }

  JAXCONV_DEVICE Position position(Position local) const {
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i)
      local.at[i] = first_.at[i] + local.at[i] * halo_.axes[i].classes.value;
    local.sample += first_.sample;
    return local;
  }

  // The pixels under windows whose offsets go from reaches[i].first to reaches[i].last. Those that
  // only positions beyond the last would read stay zero: wgrad would multiply a NaN there by zero.
  template <class T>
  JAXCONV_DEVICE Region<T> source(const T* data, int width,
                                  const Reach (&reaches)[kTunedRank]) const {
    Region<T> region{data, geometry_.source_channels, width, geometry_.batch, first_.sample, {},
                     {}};
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i) {
      const Slide& axis = geometry_.axes[i];
      const Divisor& classes = halo_.axes[i].classes;
      const int later = classes.quotient(greater(axis.positions.value - 1 - first_.at[i], 0));
      const int last = first_.at[i] + later * classes.value;
      region.extents[i] = axis.source;
      region.axes[i] = {
          first_.at[i] * axis.source_step + reaches[i].first, halo_.axes[i].pitch.value,
          greater(lesser(last * axis.source_step + reaches[i].last + 1, axis.source), 0)};
    }
    return region;
  }

  // The pixels of the positions themselves, for wgrad's dy.
  template <class T>
  JAXCONV_DEVICE Region<T> target(const T* data, int width) const {
    Region<T> region{data, geometry_.target_channels, width, geometry_.batch, first_.sample, {},
                     {}};
    JAXCONV_UNROLL
    for (int i = 0; i < kTunedRank; ++i) {
      const Slide& axis = geometry_.axes[i];
      region.extents[i] = axis.target;
      region.axes[i] = {first_.at[i] * axis.target_step,
                        halo_.axes[i].classes.value * axis.target_step, axis.target};
    }
    return region;
  }

 private:
  const Geometry& geometry_;
  const Halo& halo_;
  Position first_;
};

// Calls copy(to, from, first, end) for each copy, whose elements from `first` to `end` exist.
template <class T, class Copy>
JAXCONV_DEVICE void for_each_copy(T* to, const Staging& staging, const Region<T>& region,
                                  const Copy& copy) {
  const Lattice(&axes)[kTunedRank] = region.axes;
  // Pixels are counted modulo 2^32, which is right wherever the coordinates are inside.
  const auto first_line = [&](int sample, int depth) {
    return (static_cast<unsigned>(region.sample + sample) * region.extents[0] + axes[0].at(depth)) *
           region.extents[1];
  };
  // Returns a function that copies one element's place in a pixel, of the row that it is given.
  const auto place = [&](int pixel, int element) {
    constexpr int kFar = 32;  // more pixels than any copy spans
    const auto elements = [&](int pixels) {
      return lesser(greater(pixels, 0), kFar) * region.channels;
    };
    const int at = axes[kRowAxis].at(pixel);
    const int first = elements(-at) - element;
    const int end = lesser(elements(axes[kRowAxis].end - at), region.width) - element;
    T* const own = to + staging.pixel_offset(pixel) + element;
    return [=, &region, &copy](int offset, unsigned line, bool exists) {
      const auto source = static_cast<int>(line * region.extents[kRowAxis] + at);
      copy(own + offset, nth_line(region.data + element, source, region.channels), first,
           exists ? end : 0);
    };
  };

  // A thread keeps to one place in the pixels. It goes along a single row, and else down the rows.
  int lane = thread_index();
  if (staging.is_one_row) {
    const int element = staging.pixel_copies.pop(lane) * staging.pixel.access;
    const bool exists = axes[0].holds(0) && axes[1].holds(0);
    JAXCONV_NO_UNROLL
    for (int pixel = lane; lane < staging.lanes && pixel < staging.extents[kRowAxis];
         pixel += staging.lanes)
      place(pixel, element)(0, first_line(0, 0) + axes[1].at(0), exists);
    return;
  }
  int column = staging.row_copies.pop(lane);
  JAXCONV_NO_UNROLL
  for (; lane < staging.lanes && column < staging.row_copies.value; column += staging.threads) {
    int pixel = column;
    const int element = staging.pixel_copies.pop(pixel) * staging.pixel.access;
    const auto copy_from = place(pixel, element);
    JAXCONV_NO_UNROLL
    for (int sample = 0; sample < staging.samples; ++sample) {
      JAXCONV_NO_UNROLL
      for (int depth = 0; depth < staging.extents[0]; ++depth) {
        const bool exists = region.sample + sample < region.batch && axes[0].holds(depth);
        JAXCONV_NO_UNROLL
        for (int row = lane; row < staging.extents[1]; row += staging.lanes) {
          copy_from(staging.row_offset(sample, depth, row),
                    first_line(sample, depth) + axes[1].at(row), exists && axes[1].holds(row));
        }
      }
    }
  }
}

// Starts the copies, each of kBytes.
template <int kBytes, class T>
JAXCONV_DEVICE void stage(T* to, const Staging& staging, const Region<T>& region) {
  for_each_copy(to, staging, region, [](T* own, const T* from, int first, int end) {
    copy_async<kBytes>(own, from, first <= 0 && end > 0);
  });
}

// The same in chunks, which are gathered if they must be.
template <class T>
JAXCONV_DEVICE void stage_chunks(T* to, const Staging& staging, const Region<T>& region) {
  if (!staging.pixel.gathers) return stage<kAccessBytes>(to, staging, region);
  for_each_copy(to, staging, region, [](T* own, const T* from, int first, int end) {
    constexpr int kChunk = kAccessBytes / sizeof(T);
    Pack<T, kChunk> chunk{};
    JAXCONV_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i >= first && i < end) chunk.at[i] = load<T>(from + i);
    }
    store(own, chunk);
  });
}

JAXCONV_DEVICE void wait_until_staged() {
  commit_copies();
  wait_for_copies<0>();
  block_barrier();
}

}  // namespace jaxconv::cuda
