// fprop and dgrad along rows. A tile's rows are vectors of positions, and its columns are target
// channels.
#include <algorithm>
#include <tuple>
#include <utility>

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
             const List<Tap>& taps, const Acc* filter)
      : problem_(call.problem),
        plan_(plan),
        correlation_(plan.correlation),
        kernels_(kernels),
        taps_(taps),
        filter_(filter),
        planes_(call, plan, kernels),
        steps_(term_offsets(correlation_, planes_, taps)),
        row_phases_(correlation_.dims.back().phases()),
        pixel_channels_(plan.side_by_side(plan.target_channels())),
        position_size_(row_phases_ * pixel_channels_),
        plane_pitch_(plan.plane_pitch()),
        joins_rows_(correlation_.phases == 1 &&
                    plan.region.back() == correlation_.positions.back()),
        row_epilogue_(call, kernels, plan.region[3] * (joins_rows_ ? plan.region[2] : row_phases_),
                      pixel_channels_),
        sums_(Use::kSums, row_phases_ * plan.target_channels() * plane_pitch_),
        interleaved_(Use::kPanels, position_size_ == 1 ? 0 : volume(plan.region) * position_size_) {
  }

  void run(int64_t image, const Region& region) {
    planes_.fill(image, region);
    if (kernels_.pair_neighbours) kernels_.pair_neighbours(planes_.data(), plan_.halo_size());
    const int64_t first_group = image % problem_.groups;
    const Acc* filter =
        filter_ + first_group * std::ssize(taps_) * correlation_.sources * correlation_.targets;
    const int64_t channels = plan_.target_channels();
    for (int64_t first = 0; first < correlation_.phases; first += row_phases_) {
      for (int64_t phase = 0; phase < row_phases_; ++phase) {
        for (int64_t group = 0; group < correlation_.groups; ++group) {
          multiply(filter, first + phase, group);
        }
      }
      const Coordinates phase = unravel(first, correlation_.dims.each(&Dim::phases));
      for (int64_t channel = 0; channel < channels; channel += pixel_channels_) {
        row_epilogue_.start_at(first_group * channels + channel);
        store(plane(0, channel), image * channels + channel, region, phase);
      }
    }
  }

 private:
  // Planes are in the order in which a position's elements lie in the result.
  Acc* plane(int64_t row_phase, int64_t channel) const {
    const int64_t index =
        plan_.planar ? channel * row_phases_ + row_phase : row_phase * pixel_channels_ + channel;
    return sums_.data() + index * plane_pitch_;
  }

  void multiply(const Acc* filter, int64_t phase, int64_t group) const {
    const Range taps = taps_of(taps_, phase);
    const int64_t term = (group * std::ssize(taps_) + taps.begin) * correlation_.sources;
    const int64_t vectors = std::ssize(planes_.vectors());
    Acc tile_sums[kMaxTileBytes / sizeof(Acc)];
    Tile<Acc> tile{};
    tile.a = planes_.data();
    tile.steps = steps_.data() + term;
    tile.depth = taps.size() * correlation_.sources;
    tile.b_pitch = correlation_.targets;
    tile.sums = tile_sums;
    tile.plane_pitch = plane_pitch_ * (plan_.planar ? row_phases_ : 1);

    const int64_t panel = even_piece(correlation_.targets, kMaxVectors);
    for (int64_t target = 0; target < correlation_.targets; target += panel) {
      const int width = static_cast<int>(std::min(panel, correlation_.targets - target));
      const int64_t height = max_rows(plan_.registers, width);
      const auto& kernels = kernels_.multiply[static_cast<int>(Lanes::kPositions)][width];
      tile.b = filter + term * correlation_.targets + target;
      tile.result = plane(phase % row_phases_, group * correlation_.targets + target);
      for (int64_t row = 0; row < vectors; row += height) {
        const int64_t rows = std::min(height, vectors - row);
        tile.rows = &planes_.vectors()[row];
        tile.result_rows = &planes_.positions()[row];
        multiply_long(kernels[rows], tile, rows * width * plan_.lanes);
      }
    }
  }

  // To that plane of the result, if it has several. The last position along an axis may lack its
  // later phases.
  void store(const Acc* sums, int64_t result_plane, Region region, const Coordinates& phase) const {
    if (position_size_ > 1) {
      interleave(sums, position_size_, volume(region.extents), plane_pitch_, interleaved_.data());
      sums = interleaved_.data();
    }
    const Coordinates sizes = correlation_.dims.each(&Dim::target);
    const Coordinates pitches = row_major_pitches(sizes, 1);
    const int64_t rows = joins_rows_ ? std::exchange(region.extents[2], 1) : 1;
    for_each_row(region.extents, [&](Coordinates at) {
      bool exists = true;
      for (int i = 0; i < kAxes; ++i) {
        at[i] = (region.origin[i] + at[i]) * correlation_.dims[i].target_step() + phase[i];
        exists &= at[i] < sizes[i];
      }
      const int64_t count = std::min(region.extents.back() * row_phases_, sizes.back() - at.back());
      if (exists)
        row_epilogue_(sums, result_plane * volume(sizes) + dot(at, pitches), rows * count);
      sums += rows * region.extents.back() * position_size_;
    });
  }

  const Problem& problem_;
  const AlongRows& plan_;
  const Correlation& correlation_;
  const Kernels<Acc>& kernels_;
  const List<Tap>& taps_;
  const Acc* filter_;
  Planes<Acc> planes_;
  List<int64_t> steps_;
  int64_t row_phases_;
  int64_t pixel_channels_;
  int64_t position_size_;
  int64_t plane_pitch_;
  bool joins_rows_;  // a region's rows follow each other in the result
  RowEpilogue<Acc> row_epilogue_;
  Scratch<Acc> sums_;
  Scratch<Acc> interleaved_;  // [position][phase along the row][channel of a pixel]
};

// Joins each tap with the one that reads the next element of its plane, whose weights become the
// upper halves of its own. Returns the taps that are left, and moves their weights together.
List<Tap> pair_taps(const AlongRows& plan, const List<Tap>& taps, int64_t groups, int32_t* filter) {
  const Halo halo = plan.halo();
  List<Tap> left;
  List<std::pair<int64_t, int64_t>> halves;  // the taps' numbers, or -1 for none
  for (int64_t i = 0; i < std::ssize(taps); ++i) {
    const bool joins = i > 0 && halves.back().second < 0 && taps[i].phase == left.back().phase &&
                       halo.tap_offset(taps[i].at) ==
                           halo.tap_offset(left.back().at) + halo.position_offset({0, 0, 0, 1});
    if (joins) {
      halves.back().second = i;
    } else {
      left.push_back(taps[i]);
      halves.emplace_back(i, -1);
    }
  }
  const int64_t size = plan.correlation.sources * plan.correlation.targets;
  int32_t* to = filter;
  for (int64_t group = 0; group < groups; ++group, filter += std::ssize(taps) * size) {
    for (const auto& [low, high] : halves) {
      for (int64_t i = 0; i < size; ++i)
        *to++ = (filter[low * size + i] & 0xffff) | (high < 0 ? 0 : filter[high * size + i] << 16);
    }
  }
  return left;
}

}  // namespace

template <class Acc>
void correlate(const Call& call, const AlongRows& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const Correlation& correlation = plan.correlation;
  List<Tap> taps = taps_by_phase(correlation.dims);
  if (kernels.pair_neighbours) {  // Those that are neighbours in a plane follow each other.
    std::ranges::sort(taps, {}, [&, halo = plan.halo()](const Tap& tap) {
      const int64_t offset = halo.tap_offset(tap.at);
      return std::tuple(tap.phase, offset % halo.position_offset({0, 0, 0, 1}), offset);
    });
  }
  const Scratch<Acc> filter(Use::kShared, call.problem.w_size());
  Acc* packed = filter.data();
  for (const Tap& tap : taps) {
    for (int64_t source = 0; source < correlation.sources; ++source) {
      kernels.copy(
          {.source = call.b,
           .type = call.problem.type,
           .first = correlation.filter_offset(tap.index) + source * correlation.source_pitch,
           .row_pitch = correlation.group_pitch,
           .column_pitch = correlation.target_pitch,
           .picks = nullptr,
           .target = packed,
           .target_pitch = std::ssize(taps) * correlation.sources * correlation.targets,
           .rows = call.problem.groups,
           .columns = correlation.targets,
           .padded_columns = correlation.targets});
      packed += correlation.targets;
    }
  }
  if constexpr (std::is_integral_v<Acc>) {
    if (kernels.pair_neighbours) taps = pair_taps(plan, taps, call.problem.groups, filter.data());
  }
  share_out(pool, plan.regions(), [&](const Share& share) {
    Correlator<Acc> correlator(call, plan, kernels, taps, filter.data());
    share.for_each([&](int64_t n) {
      const auto [image, region] = plan.nth_region(n);
      correlator.run(image, region);
    });
  });
}

template void correlate(const Call&, const AlongRows&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const AlongRows&, const Kernels<double>&, const Pool&);
template void correlate(const Call&, const AlongRows&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
