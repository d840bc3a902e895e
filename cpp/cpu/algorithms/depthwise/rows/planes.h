// A region's halo, split so that neighbouring positions of one channel are adjacent.
#pragma once

#include <algorithm>

#include "cpu/algorithms/depthwise/rows/interleave.h"
#include "cpu/algorithms/depthwise/rows/plan.h"
#include "cpu/support/scratch.h"
#include "cpu/support/taps.h"

namespace jaxconv::cpu {

// The source of one region, in planes, and where each of the region's vectors starts. For one
// thread.
template <class Acc>
class Planes {
 public:
  Planes(const Call& call, const AlongRows& plan, const Kernels<Acc>& kernels)
      : plan_(plan),
        kernels_(kernels),
        source_(Operand{call.a, call.problem.type, plan.side_by_side(plan.source_channels())}
                    .completed_by(call)),
        halo_(plan.halo()),
        count_(halo_.position_offset({0, 0, 0, 1})),
        plane_size_(halo_.size() / count_),
        pixels_(volume(plan.correlation.dims.each(&Dim::source))),
        interleaved_(Use::kHalo, plan.halo_size()),
        planes_(Use::kUnfolded, count_ == 1 ? 0 : plan.halo_size()) {}

  Acc* data() const { return count_ == 1 ? interleaved_.data() : planes_.data(); }
  const List<int64_t>& vectors() const { return vectors_; }

  // The region's own number for the first position of each vector, in row-major order.
  const List<int64_t>& positions() const { return positions_; }

  int64_t offset(const Coordinates& tap, int64_t channel) const {
    const int64_t at = halo_.tap_offset(tap) + channel % source_.channels;
    return channel / source_.channels * halo_.size() + at % count_ * plane_size_ + at / count_;
  }

  void fill(int64_t image, const Region& region) {
    if (region.extents != extents_) list_vectors(region.extents);
    const int64_t channels = plan_.source_channels();
    for (int64_t channel = 0; channel < channels; channel += source_.channels) {
      const int64_t first = (image * channels + channel) * pixels_;
      Acc* const halo = interleaved_.data() + channel * halo_.size();
      halo_.fill(kernels_, source_, region, {first, source_.channels, source_.channels, {}}, halo);
      if (count_ == 1) continue;
      deinterleave(halo, count_, plane_size_, plane_size_, planes_.data() + channel * halo_.size());
    }
  }

 private:
  void list_vectors(const Coordinates& extents) {
    extents_ = extents;
    vectors_.clear();
    positions_.clear();
    const int64_t width = extents.back();
    int64_t row = 0;
    for_each_row(extents, [&](const Coordinates& at) {
      const int64_t first = halo_.position_offset(at) / count_;
      for (int64_t column = 0; column < width; column += plan_.lanes) {
        vectors_.push_back(first + std::min(column, width - plan_.lanes));
        positions_.push_back(row * width + std::min(column, width - plan_.lanes));
      }
      ++row;
    });
  }

  const AlongRows& plan_;
  const Kernels<Acc>& kernels_;
  Operand source_;
  Halo halo_;
  int64_t count_;
  int64_t plane_size_;
  int64_t pixels_;  // of an image
  Scratch<Acc> interleaved_;
  Scratch<Acc> planes_;
  Coordinates extents_{};
  List<int64_t> vectors_;
  List<int64_t> positions_;
};

// The offsets of each (group, tap, source channel), in that order.
template <class Acc>
List<int64_t> term_offsets(const Correlation& correlation, const Planes<Acc>& planes,
                           const List<Tap>& taps) {
  List<int64_t> offsets;
  for (int64_t group = 0; group < correlation.groups; ++group) {
    for (const Tap& tap : taps) {
      for (int64_t source = 0; source < correlation.sources; ++source) {
        offsets.push_back(planes.offset(tap.at, group * correlation.sources + source));
      }
    }
  }
  return offsets;
}

}  // namespace jaxconv::cpu
