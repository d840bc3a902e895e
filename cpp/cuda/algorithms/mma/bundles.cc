#include "cuda/algorithms/mma/bundles.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "cuda/planning/tail_plan.h"

namespace jaxconv::cuda {
namespace {

constexpr int kLeastColumns = 16;

int chunk_of(const Problem& problem) { return narrow(kAccessBytes / bytes_of(problem.type)); }

// The fewest that make whole chunks of sources and whole fragments of targets; 0 if there are none.
int groups_per_bundle(const Problem& problem) {
  constexpr int kMost = 16;
  if (problem.groups == 1) return 1;
  const bool transposed = problem.pass == Pass::kDgrad;
  const int64_t sources = transposed ? problem.group_outputs : problem.group_inputs;
  const int64_t targets = transposed ? problem.group_inputs : problem.group_outputs;
  int found = 0;
  for (int groups = 1; groups <= kMost && found * targets < kLeastColumns; groups *= 2) {
    if (problem.groups % groups == 0 && groups * sources % chunk_of(problem) == 0 &&
        groups * targets % 8 == 0) {
      found = groups;
    }
  }
  return found;
}

Geometry folded(const Problem& problem) {
  constexpr int64_t kMaxPositionBytes = 256;  // or a tile of them would crowd shared memory
  Geometry geometry(problem, TapOrder::kByOffset);
  const Slide& row = geometry.axes[kRowAxis];
  if (problem.groups > 1 || row.offset_step > 1) return geometry;
  const int64_t position_bytes = row.source_step * bytes_of(problem.type) * geometry.sources.value;
  const int64_t most = std::min<int64_t>(
      {kLeastColumns / (int64_t{geometry.phases} * geometry.targets.value),
       kMaxPhases / row.target_step, row.positions.value, kMaxPositionBytes / position_bytes});
  if (most > 1) geometry.fold_row(narrow(std::bit_floor<uint64_t>(most)));
  return geometry;
}

// Eight pixels' chunks, which ldmatrix reads together, must be in different banks. wgrad's TF32
// reads two chunks of four pixels instead.
Staging::Pixel pixel_of(const Problem& problem, int64_t elements, bool gathers) {
  const int chunk = chunk_of(problem);
  int chunks = narrow(ceil_div(elements, chunk));
  const bool in_pairs =
      problem.pass == Pass::kWgrad && problem.type == DType::kFloat32 && chunks > 1;
  while (in_pairs ? chunks % 4 != 2 : chunks % 2 == 0) ++chunks;
  return {narrow(elements), chunks * chunk, chunk, gathers};
}

int row_fragments_of(const Problem& problem, const Bundles& bundles) {
  return narrow(ceil_div(int64_t{bundles.depth_chunks} * chunk_of(problem), 16));
}

int bands_of(const Problem& problem, const Bundles& bundles) {
  return narrow(ceil_div(row_fragments_of(problem, bundles), row_fragments(bundles.fragments)));
}

}  // namespace

Bundles::Bundles(const Problem& problem)
    : geometry(folded(problem)),
      transposed(problem.pass == Pass::kDgrad),
      groups(groups_per_bundle(problem)),
      count(problem.groups / groups),
      sources(int64_t{groups} * geometry.sources.value),
      targets(int64_t{groups} * geometry.targets.value),
      run(geometry.axes[kRowAxis].offset_step == 1 ? std::max(chunk_of(problem) / sources.value, 1)
                                                   : 1),
      chunks(ceil_div(sources.value, chunk_of(problem))),
      depth_chunks(chunks.value),
      columns(geometry.phases * targets.value) {
  for (int i = 0; i < kTunedRank; ++i) {
    const Slide& axis = geometry.axes[i];
    const Reach reach = axis.reach();
    const bool in_runs = i == kRowAxis && run > 1;
    const int spacing = in_runs ? run : axis.offset_step;
    reaches[i] = reach;
    taps[i] = Divisor((reach.last - reach.first) / spacing + 1);
    const int pitch = in_runs ? std::gcd(spacing, axis.source_step) : spacing;
    windows[i] = {(taps[i].value - 1) * spacing, taps[i].value > 1 ? pitch : axis.source_step};
    depth_chunks *= taps[i].value;
  }
  steps = Divisor(ceil_div(depth_chunks, 2));

  const Slide& row = geometry.axes[kRowAxis];
  const Axis& original = problem.axes[kRowAxis];
  row_end =
      transposed
          ? row.source
          : narrow(std::max<int64_t>(
                (original.output - 1) * original.stride + original.reach() - original.pad + 1, 0));

  // With one group, the phases of a row follow each other in memory.
  const bool whole_phases = problem.groups == 1 && row.target % row.target_step == 0;
  const int adjacent = targets.value * (whole_phases ? row.target_step : 1);
  const bool is_wide = problem.pass == Pass::kWgrad || adjacent % chunk_of(problem) == 0;
  has_packs = adjacent % 4 == 0;
  fragments = !is_wide || columns <= 16 ? 2 : round_up(columns, 32) < round_up(columns, 64) ? 4 : 8;
  if (problem.has_tail()) fragments = std::min(fragments, 4);  // it has no registers beside more
  pack = problem.has_tail() ? kQuad : std::min(2 * fragments, chunk_of(problem));
  column_tiles = Divisor(ceil_div(columns, int64_t{8} * fragments));
}

std::string_view Bundles::refusal(const Problem& problem) {
  constexpr int64_t kMaxGroupWeights = 1 << 16;
  constexpr int64_t kMaxPackedBytes = 8 << 20;
  constexpr std::string_view kTooLarge = "it needs a filter that fits shared memory";
  if (accumulator_of(problem.type) != DType::kFloat32)
    return "it needs float32, bfloat16 or float16";
  if (groups_per_bundle(problem) == 0)
    return "it needs groups that add up to multiples of 8 channels";
  if (problem.w_size() / problem.groups > kMaxGroupWeights) return kTooLarge;
  for (const Slide& axis : Geometry(problem, TapOrder::kByOffset).axes) {
    if (axis.phases.value > 1 && axis.offset_step > 1)
      return "it needs dilation or a stride, not both";
  }
  const Geometry geometry = folded(problem);
  if (int64_t{geometry.phases} * geometry.targets.value > kMaxGroupWeights) return kTooLarge;
  return Bundles(problem).packed_bytes() > kMaxPackedBytes ? kTooLarge : "";
}

BundleLayout::BundleLayout(const Problem& problem, const Bundles& bundles, const HaloTile& tile)
    : halo(bundles.geometry, bundles.windows, tile),
      source(tile.samples, {halo.axes[0].extent, halo.axes[1].extent, halo.axes[2].extent},
             halo.axes[kRowAxis].stride,
             pixel_of(problem, int64_t{tile.units} * bundles.run * bundles.sources.value,
                      bundles.sources.value % chunk_of(problem) != 0),
             tile.threads),
      dy(tile.samples, tile.positions, 1,
         pixel_of(problem, (tile.units - 1) * bundles.targets.value + 8 * bundles.fragments,
                  bundles.targets.value % chunk_of(problem) != 0),
         tile.threads),
      units(tile.units),
      slabs(ceil_div(bundles.count.value, tile.units)),
      band_fragments(
          narrow(ceil_div(row_fragments_of(problem, bundles), bands_of(problem, bundles)))),
      teams(tile.units * bands_of(problem, bundles), tile.threads / 32),
      other_start(source.size() * bytes_of(problem.type)) {
  const bool is_wgrad = problem.pass == Pass::kWgrad;
  table_start = other_start + (is_wgrad ? dy.size() * bytes_of(problem.type)
                                        : int64_t{4} * tile.units * bundles.tile_words());
  totals_start =
      round_up(table_start + int64_t{4} * (is_wgrad ? halo.size : 2 * bundles.steps.value),
               problem.has_tail() ? kAccessBytes : 1);
  shared_bytes =
      totals_start + totals_bytes(problem, int64_t{tile.threads / 32} * 2 * bundles.fragments);
}

}  // namespace jaxconv::cuda
