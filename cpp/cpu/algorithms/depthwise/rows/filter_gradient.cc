// wgrad along rows. A tile's rows are (tap, source channel) pairs, and its loop runs over vectors
// of positions.
#include <algorithm>
#include <functional>
#include <type_traits>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/depthwise/rows/planes.h"
#include "cpu/algorithms/splits.h"

namespace jaxconv::cpu {
namespace {

template <class Acc>
class Differentiator {
 public:
  // There is one addition per region and element, so these can afford to be wide.
  using Total = std::conditional_t<std::is_integral_v<Acc>, Acc, double>;

  Differentiator(const Call& call, const AlongRows& plan, const Kernels<Acc>& kernels)
      : problem_(call.problem),
        plan_(plan),
        correlation_(plan.correlation),
        kernels_(kernels),
        dy_{call.b, call.problem.type, plan.target_channels()},
        planes_(call, plan, kernels),
        rows_(term_offsets(correlation_, planes_, taps_by_phase(correlation_.dims))),
        pixels_(Use::kSums, plan.planar ? 0 : volume(plan.region) * dy_.channels),
        vectors_(Use::kPanels, plan.region_vectors() * dy_.channels * plan.lanes) {}

  // `totals` is laid out like an unflipped w.
  void add(int64_t image, const Region& region, Total* totals) {
    planes_.fill(image, region);
    plan_.side_by_side(dy_.channels) == 1 ? copy_dy_planes(image, region) : copy_dy_pixels(region);
    totals += image % problem_.groups * correlation_.targets;
    const int64_t outputs = problem_.outputs();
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
        for (int64_t row = 0; row < rows.size(); ++row) {
          Total* own = totals + (rows.begin + row) * outputs + column;
          for (int64_t i = 0; i < width; ++i) own[i] += sums[row * width + i];
        }
      }
    }
  }

 private:
  struct Step {
    int64_t from;
    int64_t to;
  };

  // These two give [vector][channel][lane]. Lanes that overlap the vector before become zero, to
  // count once.
  void copy_dy_planes(int64_t image, const Region& region) const {
    const Coordinates pitches = row_major_pitches(correlation_.positions, 1);
    const auto [samples, depth, height, width] = region.extents;
    const int64_t size = height * round_up(width, plan_.lanes) * dy_.channels;
    for (int64_t channel = 0; channel < dy_.channels; ++channel) {
      const int64_t origin = (image * dy_.channels + channel) * volume(correlation_.positions) +
                             dot(region.origin, pitches);
      Acc* to = vectors_.data() + channel * plan_.lanes;
      for_each_point({samples, depth, 1, 1}, [&](const Coordinates& at) {
        copy_dy_rows(origin + dot(at, pitches), height, width, std::exchange(to, to + size));
      });
    }
  }

  // Each call copies a row of vectors or a column of them, whichever is longer.
  void copy_dy_rows(int64_t first, int64_t height, int64_t width, Acc* to) const {
    const int64_t lanes = plan_.lanes;
    const int64_t whole = width / lanes;
    const Step across{lanes, dy_.channels * lanes};
    const Step down{correlation_.positions.back(), ceil_div(width, lanes) * across.to};
    const auto copy = [&](Step start, Step step, int64_t count) {
      kernels_.copy({.source = dy_.data,
                     .type = dy_.type,
                     .first = first + start.from,
                     .row_pitch = step.from,
                     .column_pitch = 1,
                     .picks = nullptr,
                     .target = to + start.to,
                     .target_pitch = step.to,
                     .rows = count,
                     .columns = lanes,
                     .padded_columns = lanes});
    };
    const auto [outer, inner] = height > whole ? std::pair(across, down) : std::pair(down, across);
    for (int64_t i = 0; i < std::min(height, whole); ++i) {
      copy({i * outer.from, i * outer.to}, inner, std::max(height, whole));
    }
    if (whole * lanes == width) return;
    copy({width - lanes, whole * across.to}, down, height);
    for (int64_t row = 0; row < height; ++row) {
      std::fill_n(to + row * down.to + whole * across.to, (whole + 1) * lanes - width, Acc{0});
    }
  }

  void copy_dy_pixels(const Region& region) const {
    const int64_t lanes = plan_.lanes;
    Halo(pointwise_dims(correlation_.positions), region.extents, dy_.channels)
        .fill(kernels_, dy_, region, {0, dy_.channels, dy_.channels, {}}, pixels_.data());
    Acc* to = vectors_.data();
    int64_t covered = 0;
    for (const int64_t position : planes_.positions()) {
      deinterleave(pixels_.data() + position * dy_.channels, dy_.channels, lanes, lanes, to);
      for (int64_t channel = 0; channel < dy_.channels; ++channel, to += lanes) {
        std::fill_n(to, covered - position, Acc{0});
      }
      covered = position + lanes;
    }
  }

  const Problem& problem_;
  const AlongRows& plan_;
  const Correlation& correlation_;
  const Kernels<Acc>& kernels_;
  Operand dy_;
  Planes<Acc> planes_;
  List<int64_t> rows_;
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
  share_out(pool, plan.splits, [&](const Share& share) {
    Differentiator<Acc> differentiator(call, plan, kernels);
    share.for_each([&](int64_t split) {
      std::fill_n(totals.data() + split * pitch, pitch, Total{0});
      const Range regions = nth_share(split, plan.splits, plan.regions());
      for (int64_t n = regions.begin; n < regions.end; ++n) {
        const auto [image, region] = plan.nth_region(n);
        differentiator.add(image, region, totals.data() + split * pitch);
      }
    });
  });

  add_up_splits(pool, totals.data(), plan.splits, pitch, [](Total* terms, Total* sums, int64_t n) {
    std::transform(terms, terms + n, sums, sums, std::plus());
  });
  const Scratch<Acc> sums(Use::kSums, size);
  std::copy_n(totals.data(), size, sums.data());
  const Correlation& correlation = plan.correlation;
  List<int64_t> taps(correlation.taps);
  for (int64_t tap = 0; tap < correlation.taps; ++tap) taps[tap] = correlation.filter_offset(tap);
  kernels.apply_epilogue({.epilogue = &call.epilogue,
                          .sums = sums.data(),
                          .sums_pitch = correlation.tap_pitch,
                          .per_channel = {},
                          .first = 0,
                          .result_rows = taps.data(),
                          .rows = correlation.taps,
                          .columns = correlation.tap_pitch});
}

template void filter_gradient(const Call&, const AlongRows&, const Kernels<float>&, const Pool&);
template void filter_gradient(const Call&, const AlongRows&, const Kernels<double>&, const Pool&);
template void filter_gradient(const Call&, const AlongRows&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
