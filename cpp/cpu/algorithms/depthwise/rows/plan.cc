#include "cpu/algorithms/depthwise/rows/plan.h"

#include <algorithm>

#include "cpu/algorithms/depthwise/rows/interleave.h"

namespace jaxconv::cpu {
namespace {

// Exports with their channels first rely on it, through `Task.may_be_planar`: never lower it.
constexpr int64_t kMaxChannels = 16;

Correlation of_one_image(Correlation correlation) {
  correlation.groups = correlation.positions[0] = 1;
  correlation.dims[0] = {};
  return correlation;
}

}  // namespace

std::string_view AlongRows::refusal(const Problem& problem, const Hardware& hardware, bool planar) {
  const Dim row{problem.axes[kTunedRank - 1], problem.pass == Pass::kDgrad};
  if (std::max(problem.group_inputs, problem.group_outputs) * (planar ? 1 : problem.groups) >
      kMaxChannels) {
    return "it needs at most 16 input and 16 output channels";
  }
  if (row.positions() < hardware.lanes(problem.type)) return "it needs rows that fill a vector";
  return row.phases() > kMaxChannels ? "it needs a stride of at most 16 along the rows" : "";
}

AlongRows AlongRows::cheapest(const Problem& problem, const Hardware& hardware, bool planar) {
  const Correlation correlation(problem, problem.pass == Pass::kDgrad);
  AlongRows plan{.correlation = planar ? of_one_image(correlation) : correlation,
                 .planar = planar,
                 .images = planar ? problem.batch * problem.groups : 1,
                 .lanes = hardware.lanes(problem.type),
                 .registers = hardware.registers};
  const Dims& dims = plan.correlation.dims;
  const int64_t threads = hardware.threads;

  // Along the row a cell is two vectors, so that an even share of the row is at least one.
  const Coordinates cell{1, 1, 1, 2 * plan.lanes};
  const Coordinates whole = grid_of(plan.correlation.positions, cell);
  Coordinates cells = whole;
  const auto set_region = [&] {
    for (int i = 0; i < kAxes; ++i)
      plan.region[i] = std::min(cells[i] * cell[i], dims[i].positions());
  };
  shrink_while(
      cells, whole,
      [&](int i, int64_t extent) {
        const double restart = i == kAxes - 1 ? 128 : 0;  // each row is copied and stored apart
        return (real(slots_for(dims[i], extent * cell[i])) + restart) / real(extent);
      },
      [&] {
        set_region();
        double halo = real(plan.source_channels());
        for (int i = 0; i < kAxes; ++i) halo *= real(slots_for(dims[i], plan.region[i]));
        const double sums =
            real(volume(plan.region)) * real(plan.target_channels() * dims.back().phases());
        const bool large = plan.region_vectors() > 64;
        return plan.region_vectors() > kMaxSerialTerms ||
               (halo + sums > real(hardware.l2_elements(problem.type)) / 4 && large) ||
               (threads > 1 && plan.regions() < 2 * threads);
      });
  set_region();
  if (problem.pass == Pass::kWgrad && threads > 1) {
    const int64_t affordable = std::max<int64_t>(1, (threads << 18) / problem.w_size());
    plan.splits = std::min({plan.regions(), kItemsPerThread * threads, affordable});
  }
  return plan;
}

std::pair<int64_t, Region> AlongRows::nth_region(int64_t n) const {
  const int64_t per_image = image_regions();
  Region nth = cpu::nth_region(n % per_image, region, correlation.positions);
  const int64_t width = correlation.positions.back();
  const int64_t parts = ceil_div(width, region.back());
  const Range part = nth_share(n % parts, parts, width);
  nth.origin.back() = part.begin;
  nth.extents.back() = part.size();
  return {n / per_image, nth};
}

Work AlongRows::work(const Problem& problem) const {
  const int64_t width = even_piece(correlation.targets, kMaxVectors);
  const double height = max_rows(registers, static_cast<int>(width));
  const double panels = real(correlation.groups * ceil_div(correlation.targets, width));
  // Loads that straddle two cache lines count twice.
  const double step =
      step_cycles(Lanes::kPositions, height, real(width)) / height + 0.2 / real(width);
  const double tile_rows = real(region_vectors()) * panels;

  const auto move_cycles = [&](int64_t planes) {
    if (planes == 1) return 2 / real(lanes);
    return planes <= kMaxShuffledPlanes ? 0.6 : 1.2;
  };
  const int64_t position_size = side_by_side(target_channels()) * correlation.dims.back().phases();
  const double rows = real(volume(region) / region.back() * correlation.phases) *
                      (planar ? real(source_channels() + target_channels()) / 2 : 1);
  const double copies =
      real(halo_size()) * move_cycles(halo().position_offset({0, 0, 0, 1})) +
      real(volume(region) * target_channels() * correlation.phases) * move_cycles(position_size);
  const double totals = problem.pass == Pass::kWgrad
                            ? 8 * real(correlation.taps * correlation.sources * target_channels())
                            : 0;
  const double calls = tile_rows * real(correlation.phases) * kTileCallCycles / height + 100 * rows;
  const double count = real(regions());
  return {count * tile_rows * real(correlation.taps * correlation.sources) * step, count * copies,
          count * totals, kSetupCycles + count * calls};
}

int64_t AlongRows::scratch_elements(const Problem& problem, int threads) const {
  const int64_t positions = std::max(plane_pitch(), region_vectors() * lanes);
  const int64_t sums = 2 * positions * target_channels() * correlation.dims.back().phases();
  return (problem.pass == Pass::kWgrad ? 2 * splits + 1 : 1) * problem.w_size() +
         threads * (2 * halo_size() + sums);
}

std::string AlongRows::describe() const {
  return "vectors along rows, " + std::to_string(regions()) + " regions of " + to_string(region) +
         (splits > 1 ? ", " + std::to_string(splits) + " splits" : "") +
         (planar ? ", channels first" : "");
}

}  // namespace jaxconv::cpu
