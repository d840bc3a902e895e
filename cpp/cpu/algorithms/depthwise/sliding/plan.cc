#include "cpu/algorithms/depthwise/sliding/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

namespace jaxconv::cpu {
namespace {

constexpr int64_t kMaxRegionWidth = 256;
constexpr double kMissCycles = 3;  // of a load from L2, among many

// Channels that do not fill a vector may fill half of one.
Hardware hardware_for(const Problem& problem, const Hardware& hardware) {
  return problem.inputs() < hardware.lanes(problem.type) ? hardware.with_half_vectors() : hardware;
}

}  // namespace

bool Sliding::only_scales(const Problem& problem) const {
  const auto keeps_pixels = [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
  };
  return turns() == 1 && problem.type == accumulator_of(problem.type) &&
         std::ranges::all_of(problem.axes, keeps_pixels);
}

int64_t Sliding::tap_spacing() const {
  const Dim& dim = correlation.dims.back();
  const Axis& axis = dim.axis;
  if (axis.kernel == 1) return 1;
  return dim.transposed ? axis.dilation / std::gcd(axis.dilation, axis.stride) : axis.dilation;
}

std::string_view Sliding::refusal(const Problem& problem, const Hardware& hardware) {
  const int64_t lanes = hardware_for(problem, hardware).lanes(problem.type);
  if (problem.group_inputs != problem.group_outputs || problem.inputs() < lanes ||
      lanes % problem.group_inputs != 0) {
    return "it needs as many outputs as inputs, in groups that fill whole vectors";
  }
  if (problem.type == DType::kInt8 && problem.pass == Pass::kWgrad)
    return "its wgrad needs a floating-point type";
  if (problem.type != DType::kInt8 && problem.taps() * problem.group_inputs > kMaxSerialTerms)
    return "it needs sums of at most 384 terms";
  const bool small_strides =
      std::ranges::all_of(problem.axes, [](const Axis& axis) { return axis.stride <= 2; });
  return small_strides ? "" : "it needs strides of at most 2";
}

Sliding Sliding::cheapest(const Problem& problem, const Hardware& whole) {
  const Hardware hardware = hardware_for(problem, whole);
  Sliding plan{Correlation(problem, problem.pass == Pass::kDgrad), hardware.lanes(problem.type)};
  plan.has_half_vectors = hardware.vector_bytes < whole.vector_bytes;
  plan.prefetches = outgrows_the_caches(problem);
  plan.has_four_rows = plan.gains_from_four_rows(problem, hardware);
  plan.lines = plan.gains_from_two_lines(problem, hardware) ? 2 : 1;
  const Coordinates& positions = plan.correlation.positions;
  const int64_t wanted = hardware.wanted_items(kItemsPerThread);

  // A block's weights, and the source rows that one line reads, stay in L2.
  const int64_t period = kMaxRows * plan.tap_spacing();
  plan.region = positions;
  plan.region.back() = even_piece(positions.back(), kMaxRegionWidth, period);
  const Axis& row = plan.correlation.dims.back().axis;
  const int64_t rows = plan.correlation.taps / row.kernel;
  const int64_t reused =
      rows == 1 ? 0 : rows * std::min(plan.region.back() * row.stride, row.input);
  const int64_t per_vector = plan.filter_pitch() + reused * plan.lanes;
  const int64_t fitting = hardware.l2_elements(problem.type) / per_vector;
  // A block has at least two vectors, so one that overlaps does so within its block.
  plan.blocks = ceil_div(plan.vectors(), std::max<int64_t>(fitting, 4));

  const auto too_few = [&] { return plan.regions() * plan.blocks < wanted; };
  shrink_while(
      plan.region, positions,
      [](int axis, int64_t extent) { return axis == kAxes - 1 ? 1 + 8 / real(extent) : 1; },
      [&] { return too_few() && volume(plan.region) > 2 * period; });
  if (plan.lines == 2) plan.choose_height(hardware);
  // A tail is slower on a part of the channels, and a thread finds only its own pixels in its
  // cache. So a few threads make do with few items.
  const bool makes_do = problem.pass != Pass::kWgrad && !hardware.has_many_threads();
  const int64_t least = makes_do ? hardware.wanted_items(1) : wanted;
  while (plan.regions() * plan.blocks < least && plan.vectors() >= 8 * plan.blocks)
    plan.blocks *= 2;
  if (problem.pass == Pass::kWgrad) {
    plan.splits = std::min(plan.regions(), ceil_div(wanted, plan.blocks));
  } else {
    const int64_t tile_bytes =
        plan.channels() * plan.lines * kMaxRows * bytes_of(accumulator_of(problem.type));
    plan.stack =
        std::clamp<int64_t>(kStackBytes / tile_bytes, 1, ceil_div(plan.region.back(), kMaxRows));
  }
  return plan;
}

bool Sliding::gains_from_four_rows(const Problem& problem, const Hardware& hardware) const {
  return problem.type == DType::kInt8 && hardware.has_quads && !hardware.splits_bytes &&
         turns() == 1 && volume(correlation.dims.each(&Dim::target_step)) == 1 &&
         correlation.taps > 2 * row_taps();
}

bool Sliding::gains_from_two_lines(const Problem& problem, const Hardware& hardware) const {
  const auto& [batch, depth, height, row] = static_cast<const Dims::array&>(correlation.dims);
  const bool has_kernel =
      problem.pass != Pass::kWgrad && problem.type != DType::kFloat64 &&
      problem.type != DType::kFloat16 &&
      (problem.type != DType::kInt8 || (has_four_rows && height.source_step() == 1)) &&
      has_two_line_tile(hardware.registers, row.source_step(), row.taps(), has_four_rows);
  const bool shares_rows = correlation.phases == 1 &&
                           height.target_step() * row.target_step() == 1 &&
                           depth.taps() * depth.target_step() == 1 && height.axis.dilation == 1 &&
                           height.taps() > height.source_step() && height.positions() > 1;
  const int64_t line = ceil_div(row.positions(), tap_spacing());
  return has_kernel && shares_rows && 5 * line >= 4 * ceil_div(line, kMaxRows) * kMinTwoLineRows;
}

// An odd line takes longer than half of two. Few regions must also share out evenly.
void Sliding::choose_height(const Hardware& hardware) {
  constexpr double kOddLine = 0.3;
  constexpr double kRegionVectors = 60;  // take as long as starting a region
  constexpr int64_t kManyRegions = 64;
  const Coordinates& positions = correlation.positions;
  const int64_t rows = positions[kAxes - 2];
  int64_t& height = region[kAxes - 2];
  if (height == rows) return;
  if (regions() > kManyRegions || hardware.has_many_threads()) {
    const bool has_regions_to_spare = regions() > 2 * hardware.wanted_items(2);
    if (height > 1 || has_regions_to_spare) height = std::max<int64_t>(height / 2 * 2, 2);
    return;
  }
  const auto cycles = [&](int64_t tried) {
    height = tried;
    List<double> sizes;
    for (int64_t item = 0; item < blocks * regions(); ++item) {
      const Coordinates extents = nth_region(item % regions(), region, positions).extents;
      const int64_t own = extents[kAxes - 2];
      const double line = real(volume(extents) / own * vectors()) / real(blocks);
      sizes.push_back(line * (real(own) + kOddLine * real(own % 2)) + kRegionVectors);
    }
    return std::accumulate(sizes.begin(), sizes.end(), 0.0) * hardware.stretch(sizes);
  };
  const auto heights =
      std::views::iota(height, std::min(rows, std::max<int64_t>(2 * height, 8)) + 1);
  height = std::ranges::min(heights, {}, cycles);
}

// A tile reads a cache line of each of its pixels, and with narrow vectors needs the same lines for
// the next vector. Pixels whose size has a large power of two in it share few of L1's sets.
double Sliding::lines_in_l1(const Problem& problem) const {
  constexpr int64_t kWays = 8;
  constexpr int64_t kWayBytes = 4096;
  const int64_t element = bytes_of(problem.type);
  if (lanes * element >= kLineBytes) return HUGE_VAL;
  return real(kWays * kWayBytes / std::max(kLineBytes, std::gcd(channels() * element, kWayBytes)));
}

Work Sliding::work(const Problem& problem) const {
  const Dim& row = correlation.dims.back();
  const int64_t spacing = std::min(tap_spacing(), region.back());
  const int64_t line = ceil_div(region.back(), spacing);
  const double all_lines = real(regions() * (volume(region) / region.back()) * spacing);
  const double tiles = real(ceil_div(line, kMaxRows));
  const double height = real(height_for(even_piece(line, kMaxRows), lines));
  const double phases = real(correlation.phases);
  const int64_t live_rows =
      correlation.dims[1].live_taps().size() * correlation.dims[2].live_taps().size();
  const int64_t lower_rows = (lines - 1) * correlation.dims[2].source_step();
  const double tap_rows = real(live_rows * row.phases() + lower_rows) / lines;
  // Gathering a word of four rows takes about as long as its product, and rescaling as three.
  const int64_t terms = has_four_rows ? 2 * line_words() + 3 : live_rows * row.taps();
  const double tile = real(terms) * height * (row.taps() > 2 ? 0.55 : 0.9);
  const double all_tiles = all_lines * real(vectors() * turns()) * tiles;
  const double tables =
      real(blocks) * (tap_rows * (real(line + row.taps()) + 20) + phases * (60 + 40 * tiles));
  const double pixels = real(live_rows) * (height * real(row.source_step()) + real(row.taps() - 1));
  const double misses = kMissCycles * std::max(pixels + height - lines_in_l1(problem), 0.0);
  return {all_tiles * tile, all_tiles * (4 * tap_rows + phases * height + misses),
          problem.is_prepared ? 0 : real(vectors() * turns() * correlation.taps * splits) * 4,
          kSetupCycles + all_lines * tables};
}

int64_t Sliding::scratch_elements(const Problem& problem, int threads) const {
  const int64_t filter = vectors() * filter_pitch();
  if (problem.pass == Pass::kWgrad) return splits * filter + 2 * filter / blocks * threads;
  return (block_size() + lines * stack * kMaxRows * channels()) * threads;
}

std::string Sliding::describe() const {
  return std::string(lines == 2 ? "sliding along two rows, " : "sliding along rows, ") +
         (has_four_rows ? "with packed terms, " : "") + std::to_string(regions()) + " regions of " +
         to_string(region) + ", " + std::to_string(blocks) + " blocks" +
         (splits > 1 ? ", " + std::to_string(splits) + " splits" : "");
}

}  // namespace jaxconv::cpu
