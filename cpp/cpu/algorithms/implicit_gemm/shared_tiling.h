// What all threads of one call of fprop or dgrad work from. See Tiling.
#pragma once

#include <optional>

#include "cpu/algorithms/channel_table.h"
#include "cpu/algorithms/halo.h"
#include "cpu/algorithms/im2col/unfolded.h"
#include "cpu/algorithms/implicit_gemm/packed_filter.h"
#include "cpu/algorithms/long_tile.h"
#include "cpu/support/isa.h"

namespace jaxconv::cpu {

// A bit per axis. The last position along an axis may lack its later phases.
using AxisMask = unsigned;

template <class Acc>
struct SharedTiling {
  SharedTiling(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
               const Pool& pool)
      : call(call),
        tiling(tiling),
        dims(tiling.correlation.dims),
        kernels(kernels),
        // Packed channels are copied as the bits of one element of the accumulator's type.
        source(Operand{
            call.a,
            tiling.lanes == Lanes::kPacked ? accumulator_of(call.problem.type) : call.problem.type,
            tiling.correlation.groups * tiling.correlation.sources, tiling.runs}
                   .completed_by(call, dims.back().source())),
        halo(dims, tiling.region, tiling.in_place ? source.channels : tiling.pixel_pitch,
             tiling.in_place),
        filter(call, tiling, kernels, pool),
        result_bytes(bytes_of(call.epilogue.type)),
        target_pitches(row_major_pitches(dims.each(&Dim::target), call.problem.result_channels())) {
    List<int64_t> tap_offsets;
    tap_offsets.reserve(filter.taps().size());
    for (const Tap& tap : filter.taps()) tap_offsets.push_back(halo.tap_offset(tap.at));
    const int64_t slices = tiling.slices();
    last_steps = reduction_offsets(tiling, tap_offsets, tiling.nth_slice(slices - 1).size());
    if (slices > 1) steps = reduction_offsets(tiling, tap_offsets, tiling.slice);
    if (tiling.unfolds) {
      unfolded.emplace(tap_offsets, tiling.slice, tiling.unfolded_pitch());
      last_steps = multiples_of(1, std::ssize(last_steps));
    }
    for (int i = 0; i < kAxes; ++i) position_pitches[i] = target_pitches[i] * dims[i].phases();

    const Epilogue& epilogue = call.epilogue;
    tile_converts = epilogue.type != accumulator_of(call.problem.type);
    const bool tile_can_convert =
        tiling.broadcasts() &&
        (std::is_integral_v<Acc> || (epilogue.type == DType::kBFloat16 && current_isa().has_pairs));
    tile_can_store = !tiling.on_amx && fits_a_tile(epilogue) &&
                     (!tile_converts || tile_can_convert) &&
                     (!epilogue.c || (tiling.lanes == Lanes::kOutputs && !tile_converts));
    tile_masks = kernels.masks_lanes && tiling.broadcasts();
  }

  void multiply(const Tile<Acc>& tile, const Panel& panel, int64_t rows) const {
    const auto by_rows = panel.halves > 0
                             ? kernels.multiply_halved[tiling.lanes == Lanes::kPacked][panel.halves]
                             : kernels.multiply[static_cast<int>(tiling.lanes)][panel.vectors];
    multiply_long(by_rows[rows], tile, rows * panel.vectors * tiling.vector_columns());
  }

  const Call& call;
  const Tiling& tiling;
  const Dims& dims;
  const Kernels<Acc>& kernels;
  Operand source;
  Halo halo;
  PackedFilter<Acc> filter;
  ChannelTable<Acc> table{call, {.channels = tiling.broadcasts() ? tiling.group_columns() : 1}};
  std::optional<UnfoldedLayout> unfolded;
  List<int64_t> steps;
  List<int64_t> last_steps;  // of the last slice, which may be shorter
  int64_t result_bytes;      // per element
  Coordinates target_pitches;
  Coordinates position_pitches{};  // in the target
  bool tile_converts;
  bool tile_can_store;  // the epilogue is simple enough to stay in registers
  bool tile_masks;      // even in a panel whose last vector is not full
};

// One panel in one phase.
template <class Acc>
struct Band {
  Panel panel;
  Range taps;
  int64_t target_offset;
  AxisMask overhang;  // axes along which the last position lacks this phase
  Tile<Acc> tile;     // for the current round
  int64_t run = 1;    // of bands from this one on, which one call of the kernel can take
};

}  // namespace jaxconv::cpu
