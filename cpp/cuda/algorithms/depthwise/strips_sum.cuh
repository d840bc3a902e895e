// fprop and dgrad of depthwise layers, narrow groups and filters with few channels.
#pragma once

#include <ptx.cuh>

#include "cuda/algorithms/depthwise/strips.cuh"
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {

struct StripParams {
  const void* source;
  const void* w;
  Results results;
  Geometry geometry;
  bool transposed;
  Divisor phases;
  Divisor replica_blocks;
  Divisor inner_units;
  Divisor outer_units;
  Divisor inner_strips;  // per row: all of them are either inner or outer
  Divisor outer_strips;
  Slabs slabs;  // with a tail, in place of the units
  Divisor slots;
};

template <class U>
class Strip {
 public:
  using T = typename U::T;

  JAXCONV_DEVICE Strip(const StripParams& params, const Phase& phase, int64_t replica, int target)
      : params_(params),
        geometry_(params.geometry),
        phase_(phase),
        replica_(replica),
        target_(target) {
    int group = target;
    const int in_group = geometry_.targets.pop(group);
    const int first_source = group * geometry_.sources.value;
    source_ = static_cast<const T*>(params.source) + replica * geometry_.source_size + first_source;
    w_ = static_cast<const T*>(params.w) + replica * geometry_.filter_size +
         (params.transposed ? in_group * geometry_.filter_columns + first_source : target);
  }

  JAXCONV_DEVICE void sum(const Position& position) {
    const Slide& axis = geometry_.axes[kRowAxis];
    const int taps = phase_.taps(kRowAxis).value;
    const int first = position.at[kRowAxis] * axis.source_step;
    for (int j0 = 0; j0 < phase_.taps(0).value; ++j0) {
      for (int j1 = 0; j1 < phase_.taps(1).value; ++j1) {
        const int pixel = source_row(geometry_, phase_, position, j0, j1);
        if (pixel < 0) continue;
        const T* row = nth_line(source_, pixel, geometry_.source_channels);
        int j2 = 0;
        if (kSlides && slides(axis)) {
          JAXCONV_NO_UNROLL
          for (; j2 + kSlidingTaps <= taps; j2 += kSlidingTaps)
            add<kSlides ? kSlidingTaps : 1>(row, first, {j0, j1, j2});
        }
        JAXCONV_NO_UNROLL
        for (; j2 < taps; ++j2) add<1>(row, first, {j0, j1, j2});
      }
    }
  }

  JAXCONV_DEVICE void finish(Position position) {
    int64_t indices[kStrip];
    JAXCONV_UNROLL
    for (int i = 0; i < kStrip; ++i, ++position.at[kRowAxis]) {
      const int64_t pixel = phase_.target_pixel(position);
      indices[i] = pixel < 0 ? -1
                             : replica_ * geometry_.target_size +
                                   pixel * geometry_.target_channels + target_;
    }
    Finisher<T, U::kTargets>(params_.results, replica_, target_)(indices, sums_);
  }

  JAXCONV_DEVICE const auto& sums() const { return sums_; }

 private:
  // Larger units already reuse each load, and have no registers for more taps.
  static constexpr bool kSlides = U::kWeightRows * U::kTargets <= 8;

  template <int kTaps>
  JAXCONV_DEVICE void add(const T* row, int first, const int (&j)[kTunedRank]) {
    const int sources = U::kDiagonal ? U::kSources : geometry_.sources.value;
    const int tap_pitch = (params_.transposed ? geometry_.targets : geometry_.sources).value *
                          geometry_.filter_columns;
    const int first_tap = phase_.filter_tap(j);
    JAXCONV_NO_UNROLL
    for (int source = 0; source < sources; source += U::kSources) {
      typename U::Weights weights[kTaps];
      JAXCONV_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        load_weights(weights[t],
                     w_ + (first_tap + t * geometry_.axes[kRowAxis].tap_step) * tap_pitch, source);
      }
      for_each_pair<U, kTaps>(geometry_, row + source, first + phase_.offset(kRowAxis, j[kRowAxis]),
                              [&](int i, int t, const typename U::Sources& values) {
                                JAXCONV_UNROLL
                                for (int r = 0; r < U::kWeightRows; ++r) {
                                  JAXCONV_UNROLL
                                  for (int n = 0; n < U::kTargets; ++n)
                                    sums_[i].at[n] +=
                                        values.at[U::source_of(r, n)] * weights[t][r].at[n];
                                }
                              });
    }
  }

  // w's rows run along fprop's targets, and along dgrad's sources.
  JAXCONV_DEVICE void load_weights(typename U::Weights& weights, const T* tap, int source) const {
    const int pitch = geometry_.filter_columns;
    if (U::kDiagonal || !params_.transposed) {
      JAXCONV_UNROLL
      for (int r = 0; r < U::kWeightRows; ++r)
        weights[r] = load_pack<U::kTargets>(nth_line(tap, source + r, pitch));
    } else {
      JAXCONV_UNROLL
      for (int n = 0; n < U::kTargets; ++n) {
        const auto column = load_pack<U::kWeightRows>(nth_line(tap + source, n, pitch));
        JAXCONV_UNROLL
        for (int r = 0; r < U::kWeightRows; ++r) weights[r].at[n] = column.at[r];
      }
    }
  }

  const StripParams& params_;
  const Geometry& geometry_;
  const Phase& phase_;
  int64_t replica_;
  int target_;
  const T* source_;
  const T* w_;
  typename U::Targets sums_[kStrip] = {};
};

// A block keeps to one slab of channels, so that its threads can add up their totals.
template <class T, int kUnit>
struct TailedStrips {
  using Params = StripParams;
  static constexpr int kBlockThreads = kThreads;
  static constexpr int kResidentBlocks = 2;

  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    const Geometry& geometry = params.geometry;
    int replica = block_index();
    const SlabThread<kQuad> thread(arrays, params.slabs, replica);
    const int slot = params.slots.pop(replica);
    int item = slot;
    const Phase phase(geometry, params.phases.pop(item));
    item = item * params.slabs.sharers + thread.sharer();

    Position position;
    position.at[kRowAxis] = params.inner_strips.pop(item) * kStrip;
    position.at[1] = geometry.axes[1].positions.pop(item);
    position.at[kRowAxis] += params.outer_strips.pop(item) * kStrip;
    position.at[0] = geometry.axes[0].positions.pop(item);
    position.sample = item;
    const int channel = position.sample < geometry.batch ? thread.channel() : -1;

    Strip<UnitOf<T, kUnit>> strip(params, phase, replica, greater(channel, 0));
    if (channel >= 0) strip.sum(position);
    TailRunner<Tail, kQuad, kStrip> runner(arrays, replica, channel);
    runner.fetch([&](int) {
      const int pixel = channel >= 0 ? phase.target_pixel(position) : -1;
      ++position.at[kRowAxis];
      return pixel;
    });
    runner.finish([&](int i) { return strip.sums()[i]; });
    thread.finish(runner, replica, slot);
  }
};

}  // namespace jaxconv::cuda
