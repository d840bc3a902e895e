// Reads a filter that has its taps last, as PyTorch's has. For one thread.
//
// A few sources of one panel are transposed into L1 with all their taps, so that w is read in
// order. Each tap is then copied from there.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/support/correlation.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {

template <class Acc>
class StagedFilter {
 public:
  static constexpr int64_t kSources = 16;

  StagedFilter(const Call& call, const Correlation& correlation, const Kernels<Acc>& kernels)
      : call_(call),
        correlation_(correlation),
        kernels_(kernels),
        memory_(call.problem.taps_last
                    ? kSources * correlation.taps * kMaxVectors * kMaxVectorBytes / sizeof(Acc)
                    : 0) {}

  // The columns are padded to `width`.
  void stage(Range sources, Range columns, int64_t width) {
    sources_ = sources.size();
    width_ = width;
    kernels_.copy(
        {.source = call_.b,
         .type = call_.problem.type,
         .first = sources.begin * correlation_.taps + columns.begin * correlation_.target_pitch,
         .row_pitch = 1,
         .column_pitch = correlation_.target_pitch,
         .picks = nullptr,
         .target = memory_.data(),
         .target_pitch = width,
         .rows = sources_ * correlation_.taps,
         .columns = columns.size(),
         .padded_columns = width});
  }

  // A row of that width for each source.
  void copy_tap(int64_t tap, Acc* target) const {
    kernels_.copy({.source = memory_.data(),
                   .type = accumulator_of(call_.problem.type),
                   .first = correlation_.filter_offset(tap) * width_,
                   .row_pitch = correlation_.taps * width_,
                   .column_pitch = 1,
                   .picks = nullptr,
                   .target = target,
                   .target_pitch = width_,
                   .rows = sources_,
                   .columns = width_,
                   .padded_columns = width_});
  }

 private:
  const Call& call_;
  const Correlation& correlation_;
  const Kernels<Acc>& kernels_;
  AlignedArray<Acc> memory_;
  int64_t sources_ = 0;
  int64_t width_ = 0;
};

}  // namespace jaxconv::cpu
