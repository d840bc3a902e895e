// fprop and dgrad along rows. A tile's rows are vectors of positions, and its columns are target
// channels.
#include <algorithm>
#include <span>
#include <vector>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/depthwise/rows/planes.h"
#include "cpu/algorithms/long_tile.h"
#include "cpu/algorithms/row_epilogue.h"

namespace jaxconv::cpu {
namespace {

template <class Acc>
class Correlator {
 public:
  // `filter` is [group][tap][source channel][target channel], with `taps` sorted by phase.
  Correlator(const Call& call, const AlongRows& plan, const Kernels<Acc>& kernels,
             const std::vector<Tap>& taps, const Acc* filter)
      : plan_(plan),
        correlation_(plan.correlation),
        kernels_(kernels),
        taps_(taps),
        filter_(filter),
        planes_(call, plan, kernels),
        steps_(term_offsets(correlation_, planes_, taps)),
        row_phases_(correlation_.dims.back().phases()),
        position_size_(row_phases_ * plan.target_channels()),
        row_epilogue_(call, kernels, plan.region.back() * row_phases_),
        sums_(Use::kSums, volume(plan.region) * position_size_) {}

  void run(const Region& region) {
    planes_.fill(region);
    for (int64_t first = 0; first < correlation_.phases; first += row_phases_) {
      for (int64_t phase = 0; phase < row_phases_; ++phase) {
        for (int64_t group = 0; group < correlation_.groups; ++group) {
          multiply(first + phase, group,
                   sums_.data() + phase * plan_.target_channels() + group * correlation_.targets);
        }
      }
      apply_epilogue(region, unravel(first, correlation_.dims.each(&Dim::phases)));
    }
  }

 private:
  void multiply(int64_t phase, int64_t group, Acc* sums) const {
    const Range taps = taps_of(taps_, phase);
    const int64_t term = (group * std::ssize(taps_) + taps.begin) * correlation_.sources;
    const int64_t vectors = std::ssize(planes_.vectors());
    const int64_t lanes = plan_.lanes;
    Acc tile_sums[kMaxTileBytes / sizeof(Acc)];
    Tile<Acc> tile{};
    tile.a = planes_.data();
    tile.steps = steps_.data() + term;
    tile.depth = taps.size() * correlation_.sources;
    tile.b_pitch = correlation_.targets;
    tile.sums = tile_sums;
    tile.result = position_size_ == 1 ? sums : nullptr;

    const int64_t panel = even_piece(correlation_.targets, kMaxVectors);
    for (int64_t target = 0; target < correlation_.targets; target += panel) {
      const int width = static_cast<int>(std::min(panel, correlation_.targets - target));
      const int64_t height = max_rows(plan_.registers, width);
      const auto& kernels = kernels_.multiply[static_cast<int>(Lanes::kPositions)][width];
      tile.b = filter_ + term * correlation_.targets + target;
      for (int64_t row = 0; row < vectors; row += height) {
        const int64_t rows = std::min(height, vectors - row);
        tile.rows = &planes_.vectors()[row];
        tile.result_rows = &planes_.positions()[row];
        multiply_long(kernels[rows], tile, rows * width * lanes);
        if (!tile.result)
          interleave(tile_sums, {tile.result_rows, static_cast<size_t>(rows)}, width,
                     sums + target);
      }
    }
  }

  void interleave(const Acc* from, std::span<const int64_t> positions, int width, Acc* sums) const {
    const int64_t lanes = plan_.lanes;
    const int64_t pitch = position_size_;
    for (const int64_t position : positions) {
      for (int n = 0; n < width; ++n, from += lanes) {
        Acc* to = sums + position * pitch + n;
        for (int64_t lane = 0; lane < lanes; lane += 2) {
          to[lane * pitch] = from[lane];
          to[(lane + 1) * pitch] = from[lane + 1];
        }
      }
    }
  }

  // The last position along an axis may lack its later phases.
  void apply_epilogue(const Region& region, const Coordinates& phase) const {
    const Coordinates sizes = correlation_.dims.each(&Dim::target);
    const Coordinates pitches = row_major_pitches(sizes, 1);
    const Acc* sums = sums_.data();
    for_each_row(region.extents, [&](Coordinates at) {
      bool exists = true;
      for (int i = 0; i < kAxes; ++i) {
        at[i] = (region.origin[i] + at[i]) * correlation_.dims[i].target_step() + phase[i];
        exists &= at[i] < sizes[i];
      }
      const int64_t count = std::min(region.extents.back() * row_phases_, sizes.back() - at.back());
      if (exists) row_epilogue_(sums, dot(at, pitches), count);
      sums += region.extents.back() * position_size_;
    });
  }

  const AlongRows& plan_;
  const Correlation& correlation_;
  const Kernels<Acc>& kernels_;
  const std::vector<Tap>& taps_;
  const Acc* filter_;
  Planes<Acc> planes_;
  std::vector<int64_t> steps_;
  int64_t row_phases_;
  int64_t position_size_;
  RowEpilogue<Acc> row_epilogue_;
  Scratch<Acc> sums_;  // [position][phase along the row][target channel]
};

}  // namespace

template <class Acc>
void correlate(const Call& call, const AlongRows& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const Correlation& correlation = plan.correlation;
  const std::vector<Tap> taps = taps_by_phase(correlation.dims);
  const Scratch<Acc> filter(Use::kShared, call.problem.w_size());
  Acc* packed = filter.data();
  for (int64_t group = 0; group < correlation.groups; ++group) {
    for (const Tap& tap : taps) {
      kernels.copy({.source = call.b,
                    .type = call.problem.type,
                    .first = correlation.filter_offset(tap.index) + group * correlation.group_pitch,
                    .row_pitch = correlation.source_pitch,
                    .column_pitch = correlation.target_pitch,
                    .picks = nullptr,
                    .target = packed,
                    .target_pitch = correlation.targets,
                    .rows = correlation.sources,
                    .columns = correlation.targets,
                    .padded_columns = correlation.targets});
      packed += correlation.sources * correlation.targets;
    }
  }
  parallel_for(pool, plan.regions(), [&](int64_t begin, int64_t end) {
    Correlator<Acc> correlator(call, plan, kernels, taps, filter.data());
    for (int64_t region = begin; region < end; ++region) correlator.run(plan.nth_region(region));
  });
}

template void correlate(const Call&, const AlongRows&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const AlongRows&, const Kernels<double>&, const Pool&);
template void correlate(const Call&, const AlongRows&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
