#include "cpu/algorithms/im2col/plan.h"

#include <algorithm>

namespace jaxconv::cpu {
namespace {

constexpr double kCachedFilter = 1 << 17;  // elements

// On average, per pixel of a region of this extent.
double positions_per_pixel(const Axis& axis, int64_t extent) {
  const double cuts = real(ceil_div(axis.input, extent) - 1);
  const bool aligned = extent % axis.stride == 0 && axis.pad % axis.stride == 0;
  const double shared =
      aligned ? real(axis.reach() / axis.stride) : real(axis.reach()) / real(axis.stride);
  return (real(axis.output) + cuts * shared) / real(axis.input);
}

}  // namespace

Coordinates Col2im::margins() const {
  Coordinates margins{};
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = forward.dims[i].axis;
    const bool disjoint = axis.reach() < axis.stride && axis.pad % axis.stride == 0 &&
                          (region[i] % axis.stride == 0 || region[i] == axis.input) &&
                          (axis.output - 1) * axis.stride - axis.pad + axis.reach() < axis.input;
    margins[i] = disjoint ? 0 : axis.reach();
  }
  return margins;
}

Coordinates Col2im::halo_extents() const {
  Coordinates extents = margins();
  for (int i = 0; i < kAxes; ++i) extents[i] = region[i] + 2 * extents[i];
  return extents;
}

Col2im Col2im::cheapest(const Problem& problem, const Hardware& hardware) {
  Col2im plan{.forward = Correlation(problem, false), .gemm = {}};
  plan.gemm = GemmTile::for_columns(plan.columns(), problem.type, hardware);
  const int64_t l2 = hardware.l2_elements(problem.type);
  const int64_t rows = plan.gemm.rows();
  // The unfolded matrix stays in L1, unless it must be taller to pay for fetching a large filter.
  const int64_t wanted = problem.w_size() > l2 / 2 ? 48 : 24;
  plan.unfolded_rows = std::max(rows, std::min(wanted, l2 / 2 / plan.columns()) / rows * rows);

  // Regions are cut between strides, where the fewest windows are shared.
  Coordinates strides{};
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = plan.forward.dims[i].axis;
    strides[i] = axis.stride <= 2 * (axis.reach() + 1) ? axis.stride : 1;
  }
  const Coordinates whole = grid_of(plan.pixels(), strides);
  Coordinates cells = whole;
  const auto set_region = [&] {
    for (int i = 0; i < kAxes; ++i)
      plan.region[i] = std::min(cells[i] * strides[i], plan.pixels()[i]);
  };
  shrink_while(
      cells, whole,
      [&](int i, int64_t extent) {
        return positions_per_pixel(plan.forward.dims[i].axis, extent * strides[i]);
      },
      [&] {
        set_region();
        double size = real(problem.inputs());
        for (const int64_t extent : plan.halo_extents()) size *= real(extent);
        return size > real(l2) || plan.regions() < hardware.wanted_items(4);
      });
  set_region();
  return plan;
}

Work Col2im::work(const Problem& problem) const {
  double windows = real(problem.input_pixels() * forward.groups);
  for (int i = 0; i < kAxes; ++i) windows *= positions_per_pixel(forward.dims[i].axis, region[i]);
  const Axis& last = forward.dims.back().axis;
  const int64_t run_taps =
      forward.groups == 1 && last.dilation == 1 && !forward.flip ? last.kernel : 1;
  const double adds = real(forward.taps / run_taps) *
                      (2 + 1.5 * real(ceil_div(run_taps * forward.sources, gemm.lanes)));
  const double halos = real(regions()) * real(volume(halo_extents()) * problem.inputs());
  const double filter = real(padded_columns() * problem.outputs());
  // A large filter is fetched again for each unfolded matrix.
  const double fetches =
      filter > kCachedFilter ? windows / real(forward.groups * unfolded_rows) + real(regions()) : 0;
  return {windows * gemm.row_cycles(columns(), real(forward.targets)),
          windows * adds + (windows * real(forward.targets) + 2 * halos) / real(gemm.lanes),
          filter * (4 + fetches) / real(gemm.lanes), kSetupCycles + 30 * windows};
}

int64_t Col2im::scratch_elements(const Problem& problem, int threads) const {
  const int64_t bytes = bytes_of(accumulator_of(problem.type));
  const int64_t own = volume(halo_extents()) * problem.inputs() +
                      unfolded_rows * (unfolded_pitch(bytes) + dy_pitch(bytes));
  return padded_columns() * problem.outputs() + threads * own;
}

std::string Col2im::describe() const {
  return "col2im from matrices of " + std::to_string(unfolded_rows) + "x" +
         std::to_string(columns()) + ", " + std::to_string(regions()) + " regions of " +
         to_string(region);
}

}  // namespace jaxconv::cpu
