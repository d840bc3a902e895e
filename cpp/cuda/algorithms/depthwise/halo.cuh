// Depthwise layers out of shared memory. See halo_layout.h.
#pragma once

#include <ptx.cuh>

#include "cuda/algorithms/depthwise/halo_layout.h"
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/halo.cuh"
#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {

struct DepthwiseParams {
  const void* source;
  const void* other;
  Results results;
  Geometry geometry;
  DepthwiseLayout layout;
  Divisor phases;
  Divisor replicas;
  int sharers;
  int first_split;
  int all_splits;
};

template <class T>
JAXCONV_DEVICE Quad load_quad(const T* from) {
  return widened<T, kQuad>(load_shared<Stored<T, kQuad>>(from));
}

JAXCONV_DEVICE void add_product(Quad& sums, const Quad& a, const Quad& b) {
  JAXCONV_UNROLL
  for (int i = 0; i < kQuad; ++i) sums.at[i] += a.at[i] * b.at[i];
}

// Calls visit(t, window) for each of `taps` taps, where window(i) is the pixel that the tap meets
// at position i of a run, and t is the tap's number modulo kRun. Each pixel is loaded once.
// Without kManyTaps there are at most kRun.
template <bool kManyTaps, class T, class Visit>
JAXCONV_DEVICE void slide(const T* pixel, int pitch, int taps, const Visit& visit) {
  Quad pixels[kRun];
  JAXCONV_UNROLL
  for (int i = 0; i < kRun - 1; ++i, pixel += pitch) pixels[i] = load_quad(pixel);
  JAXCONV_NO_UNROLL
  do {
    JAXCONV_UNROLL
    for (int t = 0; t < kRun; ++t, pixel += pitch) {
      pixels[(t + kRun - 1) % kRun] = load_quad(pixel);
      visit(t, [&](int i) -> const Quad& { return pixels[(t + i) % kRun]; });
      if (--taps == 0) return;
    }
  } while (kManyTaps);
}

template <class T>
JAXCONV_DEVICE void stage_quads(T* to, const Staging& staging, const Region<T>& region) {
  if (sizeof(T) == 4 || staging.pixel.access > kQuad)
    return stage<kAccessBytes>(to, staging, region);
  stage<sizeof(T) * kQuad>(to, staging, region);
}

// A tile's source, staged without the rows of padding.
template <class T>
class Rows {
 public:
  JAXCONV_DEVICE Rows(const DepthwiseParams& params, const Tile& tile, const Phase& phase,
                      int64_t replica, int channel)
      : layout_(params.layout) {
    const Geometry& geometry = params.geometry;
    const auto reach = [&](int i) {
      return Reach{phase.offset(i, 0), phase.offset(i, phase.taps(i).value - 1)};
    };
    Region<T> region =
        tile.source(static_cast<const T*>(params.source) + replica * geometry.source_size + channel,
                    geometry.source_channels - channel, {reach(0), reach(1), reach(2)});
    JAXCONV_UNROLL
    for (int i = 0; i < kRowAxis; ++i) {
      Lattice& axis = region.axes[i];
      const Divisor& pitch = layout_.halo.axes[i].pitch;
      skipped_[i] = pitch.quotient(greater(pitch.value - 1 - axis.first, 0));
      axis.first = axis.at(skipped_[i]);
      counts_[i] = pitch.quotient(greater(axis.end - axis.first + pitch.value - 1, 0));
    }
    stage_quads(shared_memory<T>(), layout_.source, region);
  }

  // The run at `local`, under the filter's row (j0, j1). False if that is padding.
  JAXCONV_DEVICE bool find(const Position& local, int j0, int j1, const T*& run) const {
    const int depth = local.at[0] * layout_.halo.axes[0].stride + j0 - skipped_[0];
    const int row = local.at[1] * layout_.halo.axes[1].stride + j1 - skipped_[1];
    run = shared_memory<T>() + layout_.source.row_offset(local.sample, depth, row) +
          local.at[kRowAxis] * layout_.source.pixel.pitch;
    return within(depth, counts_[0]) && within(row, counts_[1]);
  }

 private:
  const DepthwiseLayout& layout_;
  int skipped_[kRowAxis];  // rows of padding before the first one
  int counts_[kRowAxis];
};

// Runs go down a column first: the banks are spread for that.
JAXCONV_DEVICE Position nth_run(const DepthwiseLayout& layout, int index) {
  Position local;
  local.at[1] = layout.halo.axes[1].tile.pop(index);
  local.at[kRowAxis] = layout.runs.pop(index) * kRun;
  local.at[0] = layout.halo.axes[0].tile.pop(index);
  local.sample = index;
  return local;
}

// fprop and dgrad: a block takes one tile of one phase.
template <class T, class Tail>
JAXCONV_DEVICE void slide_over_tile(const DepthwiseParams& params, const TailParams* arrays) {
  const Geometry& geometry = params.geometry;
  const DepthwiseLayout& layout = params.layout;
  const int pitch = layout.source.pixel.pitch;
  int block = block_index();
  const int first_channel = layout.slabs.pop(block) * pitch;
  const Phase phase(geometry, params.phases.pop(block));
  const int64_t replica = params.replicas.pop(block);
  const Tile tile(geometry, layout.halo, block);

  const Rows<T> rows(params, tile, phase, replica, first_channel);
  T* const filter = shared_memory<T>() + layout.source.size();
  stage_quads(filter, layout.other,
              {static_cast<const T*>(params.other) + replica * geometry.filter_size + first_channel,
               geometry.filter_columns,
               geometry.filter_columns - first_channel,
               1,
               0,
               {1, 1, geometry.taps},
               {{0, 1, 1}, {0, 1, 1}, {0, 1, geometry.taps}}});
  wait_until_staged();

  int item = thread_index();
  const int quad = layout.units.pop(item) * kQuad;
  const int channel = first_channel + quad;
  const int workers = layout.units.quotient(layout.source.threads);
  const bool works = item < workers && channel < geometry.target_channels;
  if (!kHasTail<Tail> && !works) return;
  // There are no registers to keep a tail's totals from run to run.
  auto* const totals = reinterpret_cast<Quad*>(shared_memory<uint8_t>() + layout.totals_start);
  const int totals_pitch = workers * layout.units.value;
  if constexpr (kHasTail<Tail>) {
    for (int s = 0; item < workers && s < Tail::kSums; ++s)
      store(totals + s * totals_pitch + thread_index(), Quad{});
  }
  const Slide& axis = geometry.axes[kRowAxis];
  const Divisor& planes = layout.source.planes;
  const int taps = phase.taps(kRowAxis).value;
  const int tap_pitch = axis.tap_step * planes.value * pitch;

  JAXCONV_NO_UNROLL
  for (; works && item < layout.items; item += workers) {
    const Position local = nth_run(layout, item);
    if (phase.target_pixel(tile.position(local)) < 0) continue;

    Quad sums[kRun] = {};
    for (int j0 = 0; j0 < phase.taps(0).value; ++j0) {
      JAXCONV_NO_UNROLL
      for (int j1 = 0; j1 < phase.taps(1).value; ++j1) {
        const T* run;
        if (!rows.find(local, j0, j1, run)) continue;
        JAXCONV_NO_UNROLL
        for (int j2 = 0; j2 < lesser(planes.value, taps); ++j2) {
          const T* weights = filter + phase.filter_tap({j0, j1, j2}) * pitch + quad;
          slide<true>(run + j2 * layout.source.plane_pitch + quad, pitch,
                      planes.quotient(taps - 1 - j2) + 1, [&](int, const auto& window) {
                        const Quad weight = load_quad(weights);
                        weights += tap_pitch;
                        JAXCONV_UNROLL
                        for (int i = 0; i < kRun; ++i) add_product(sums[i], window(i), weight);
                      });
        }
      }
    }

    // There are no registers to keep the position through the taps.
    const Position position = tile.position(nth_run(layout, kept(item)));
    const int pixel = phase.target_pixel(position);
    const int left = axis.target - phase.target_coordinate(kRowAxis, position);
    const int step = layout.halo.axes[kRowAxis].classes.value * axis.target_step;
    if constexpr (kHasTail<Tail>) {
      constexpr int kRows = kRun / 2;
      TailRunner<Tail, kQuad, kRows> runner(*arrays, replica, kept(channel));
      runner.resume_totals(totals + thread_index(), totals_pitch);
      JAXCONV_UNROLL
      for (int first = 0; first < kRun; first += kRows) {
        runner.fetch(
            [&](int i) { return Line(pixel + (first + i) * step, (first + i) * step < left); });
        runner.finish([&](int i) { return sums[first + i]; });
      }
      runner.leave_totals(totals + thread_index(), totals_pitch);
    } else {
      int64_t index =
          replica * geometry.target_size + int64_t{pixel} * geometry.target_channels + channel;
      int64_t indices[kRun];
      JAXCONV_UNROLL
      for (int i = 0; i < kRun; ++i, index += int64_t{step} * geometry.target_channels)
        indices[i] = i * step < left ? index : -1;
      Finisher<T, kQuad>(params.results, replica, channel)(indices, sums);
    }
  }
  if constexpr (kHasTail<Tail>) {
    if (Tail::kSums == 0) return;
    block_barrier();
    fill_slots<Tail>(*arrays, replica, totals->at, layout.units.value * kQuad, workers,
                     layout.source.threads, [&](int column) {
                       const int own = first_channel + column;
                       return Slot{block * geometry.phases + phase.index(),
                                   own < geometry.target_channels ? own : -1};
                     });
  }
}

template <class T>
struct DepthwiseHalo {
  using Params = DepthwiseParams;
  static constexpr int kBlockThreads = kThreads;
  static constexpr int kResidentBlocks = 2;

  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    slide_over_tile<T, Tail>(params, &arrays);
  }
};

}  // namespace jaxconv::cuda
