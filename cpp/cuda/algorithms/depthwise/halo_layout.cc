#include "cuda/algorithms/depthwise/halo_layout.h"

#include <algorithm>
#include <span>

#include "cuda/planning/tail_plan.h"

namespace jaxconv::cuda {
namespace {

Staging::Pixel pixel_of(const Problem& problem, const HaloTile& tile) {
  const int elements = tile.units * kQuad;
  const int64_t bytes = bytes_of(problem.type);
  return {elements, elements,
          std::min(access_elements(elements, bytes), access_elements(problem.groups, bytes)),
          false};
}

Staging source_staging(const Problem& problem, const Geometry& geometry, const Halo& halo,
                       const HaloTile& tile) {
  const auto rows = [&](int i) {
    const int64_t lattice = ceil_div(geometry.axes[i].source, halo.axes[i].pitch.value);
    return static_cast<int>(std::min<int64_t>(halo.axes[i].extent, lattice));
  };
  const HaloAxis& row = halo.axes[kRowAxis];
  Staging staging(tile.samples, {rows(0), rows(1), row.extent}, row.stride, pixel_of(problem, tile),
                  tile.threads);
  // Neighbouring threads take neighbouring rows: of positions, or in wgrad of taps.
  staging.spread_rows(problem.pass == Pass::kWgrad ? 1 : halo.axes[1].stride,
                      bytes_of(problem.type));
  return staging;
}

}  // namespace

DepthwiseLayout::DepthwiseLayout(const Problem& problem, const Geometry& geometry,
                                 const HaloTile& tile)
    : halo(geometry, {window(geometry.axes[0]), window(geometry.axes[1]), window(geometry.axes[2])},
           tile),
      source(source_staging(problem, geometry, halo, tile)),
      other(problem.pass == Pass::kWgrad
                ? Staging(tile.samples, tile.positions, 1, source.pixel, tile.threads)
                : Staging(1, {1, 1, geometry.taps}, 1, source.pixel, tile.threads)),
      units(tile.units),
      slabs(ceil_div(problem.groups, source.pixel.elements)),
      runs(tile.positions[kRowAxis] / kRun),
      items(halo.size / kRun),
      tap_planes(std::min(source.planes.value, geometry.axes[kRowAxis].kernel)),
      tap_runs(ceil_div(ceil_div(geometry.axes[kRowAxis].kernel, source.planes.value), kRun)),
      teams(geometry.taps / geometry.axes[kRowAxis].kernel * tap_planes.value * tap_runs.value,
            tile.threads / tile.units),
      totals_start(round_up((source.size() + other.size()) * bytes_of(problem.type),
                            problem.has_tail() ? kAccessBytes : 1)),
      shared_bytes(totals_start + totals_bytes(problem, tile.threads)) {}

std::string_view DepthwiseLayout::refusal(const Problem& problem) {
  constexpr int64_t kMaxTaps = 1 << 14;
  if (accumulator_of(problem.type) != DType::kFloat32)
    return "it needs float32, bfloat16 or float16";
  if (problem.group_inputs != 1 || problem.group_outputs != 1 || problem.groups % kQuad != 0)
    return "it needs a multiple of 4 groups, of one channel each";
  return problem.taps() > kMaxTaps ? "it needs a filter that fits shared memory" : "";
}

Window DepthwiseLayout::window(const Slide& axis) {
  int taps = 1;
  for (const Taps& phase : std::span(axis.taps, axis.phases.value))
    taps = std::max(taps, phase.count.value);
  return {(taps - 1) * axis.offset_step, taps > 1 ? axis.offset_step : axis.source_step};
}

}  // namespace jaxconv::cuda
