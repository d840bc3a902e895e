// wgrad along rows. A tile's rows are (tap, source channel) pairs, and its loop runs over vectors
// of positions.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/depthwise/rows/planes.h"

namespace jaxconv::cpu {
namespace {

template <class Acc>
class Differentiator {
 public:
  // There is one addition per region and element, so these can afford to be wide.
  using Total = std::conditional_t<std::is_integral_v<Acc>, Acc, double>;

  Differentiator(const Call& call, const AlongRows& plan, const Kernels<Acc>& kernels)
      : plan_(plan),
        correlation_(plan.correlation),
        kernels_(kernels),
        dy_{call.b, call.problem.type, plan.target_channels()},
        planes_(call, plan, kernels),
        rows_(term_offsets(correlation_, planes_, taps_by_phase(correlation_.dims))),
        pixels_(Use::kSums, volume(plan.region) * dy_.channels),
        vectors_(Use::kPanels, plan.region_vectors() * dy_.channels * plan.lanes) {}

  // `totals` is laid out like an unflipped w.
  void add(const Region& region, Total* totals) {
    planes_.fill(region);
    copy_dy(region);
    const int64_t terms = correlation_.taps * correlation_.sources;
    const int64_t panel = even_piece(correlation_.targets, kMaxVectors);
    Acc sums[kMaxRows * kMaxVectors];
    Tile<Acc> tile{};
    tile.a = planes_.data();
    tile.steps = planes_.vectors().data();
    tile.depth = std::ssize(planes_.vectors());
    tile.b_pitch = dy_.channels * plan_.lanes;
    tile.sums = sums;
    for (int64_t column = 0, width = 0; column < dy_.channels; column += width) {
      width = std::min(panel, correlation_.targets - column % correlation_.targets);
      tile.b = vectors_.data() + column * plan_.lanes;
      const int64_t tiles = ceil_div(terms, max_rows(plan_.registers, static_cast<int>(width)));
      for (int64_t n = 0; n < tiles; ++n) {
        const Range rows = nth_share(n, tiles, terms);
        tile.rows = &rows_[column / correlation_.targets * terms + rows.begin];
        kernels_.multiply[static_cast<int>(Lanes::kReduction)][width][rows.size()](tile);
        for (int64_t i = 0; i < rows.size() * width; ++i) {
          totals[(rows.begin + i / width) * dy_.channels + column + i % width] += sums[i];
        }
      }
    }
  }

 private:
  // As [vector][channel][lane]. Lanes that overlap the vector before become zero, to count once.
  void copy_dy(const Region& region) const {
    const int64_t lanes = plan_.lanes;
    const bool already_vectors = dy_.channels == 1 && region.extents.back() % lanes == 0;
    Halo(pointwise_dims(correlation_.positions), region.extents, dy_.channels)
        .fill(kernels_, dy_, region, {0, dy_.channels, dy_.channels, {}},
              already_vectors ? vectors_.data() : pixels_.data());
    if (already_vectors) return;
    Acc* to = vectors_.data();
    int64_t covered = 0;
    for (const int64_t position : planes_.positions()) {
      Planes<Acc>::deinterleave(pixels_.data() + position * dy_.channels, dy_.channels, lanes, to,
                                lanes);
      for (int64_t channel = 0; channel < dy_.channels; ++channel, to += lanes) {
        std::fill_n(to, covered - position, Acc{0});
      }
      covered = position + lanes;
    }
  }

  const AlongRows& plan_;
  const Correlation& correlation_;
  const Kernels<Acc>& kernels_;
  Operand dy_;
  Planes<Acc> planes_;
  std::vector<int64_t> rows_;
  Scratch<Acc> pixels_;
  Scratch<Acc> vectors_;
};

}  // namespace

template <class Acc>
void filter_gradient(const Call& call, const AlongRows& plan, const Kernels<Acc>& kernels,
                     const Pool& pool) {
  using Total = typename Differentiator<Acc>::Total;
  const int64_t size = call.problem.w_size();
  const int64_t pitch = round_up(size, kLineBytes / sizeof(Total));
  const Scratch<Total> totals(Use::kShared, plan.splits * pitch);
  std::fill_n(totals.data(), plan.splits * pitch, Total{0});
  parallel_for(pool, plan.splits, [&](int64_t begin, int64_t end) {
    Differentiator<Acc> differentiator(call, plan, kernels);
    for (int64_t split = begin; split < end; ++split) {
      const Range regions = nth_share(split, plan.splits, plan.regions());
      for (int64_t region = regions.begin; region < regions.end; ++region) {
        differentiator.add(plan.nth_region(region), totals.data() + split * pitch);
      }
    }
  });

  const Scratch<Acc> sums(Use::kSums, size);
  for (int64_t i = 0; i < size; ++i) {
    Total total = 0;
    for (int64_t split = 0; split < plan.splits; ++split) total += totals.data()[split * pitch + i];
    sums.data()[i] = static_cast<Acc>(total);
  }
  const Correlation& correlation = plan.correlation;
  std::vector<int64_t> taps(correlation.taps);
  for (int64_t tap = 0; tap < correlation.taps; ++tap) taps[tap] = correlation.filter_offset(tap);
  kernels.apply_epilogue({.epilogue = &call.epilogue,
                          .sums = sums.data(),
                          .sums_pitch = correlation.tap_pitch,
                          .bias = nullptr,
                          .first = 0,
                          .result_rows = taps.data(),
                          .rows = correlation.taps,
                          .columns = correlation.tap_pitch});
}

template void filter_gradient(const Call&, const AlongRows&, const Kernels<float>&, const Pool&);
template void filter_gradient(const Call&, const AlongRows&, const Kernels<double>&, const Pool&);
template void filter_gradient(const Call&, const AlongRows&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
