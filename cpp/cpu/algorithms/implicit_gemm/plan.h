// How a correlation is cut up for the caches and the threads. The planner picks the numbers.
//
//   region  positions whose source pixels are copied together into a halo
//   stack   register tiles of a region that one call of the kernel takes
//   panel   target channels that one register tile holds
//   block   panels, of one or more groups and phases, that share a halo
//   slice   source channels of a group that are summed in one go
//
// In fprop and dgrad one thread owns a (region, block) from its first slice to its epilogue. So no
// two threads write one element, and the order of a sum does not depend on scheduling.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "cpu/algorithms/halo.h"
#include "cpu/kernels/kernels.h"
#include "cpu/support/correlation.h"
#include "cpu/support/costs.h"

namespace jaxconv::cpu {

inline int64_t packed_terms(DType type) { return bytes_of(accumulator_of(type)) / bytes_of(type); }

struct Block {
  Range groups;
  Range panels;  // within each group
  Range phases;
};

struct Panel {
  int64_t index;   // over all groups
  int64_t column;  // its first target channel, over all groups
  int64_t columns;
  int vectors;
  int halves;           // of a vector, if its tile is halved, and else zero
  int64_t halo_offset;  // of its source channels within a pixel of the block's halo
};

struct Tiling {
  struct Form {
    Lanes lanes;
    bool transposed;
    bool unfolds = false;
    bool on_amx = false;
  };

  Correlation correlation;  // in fprop and dgrad with Lanes::kPacked, a source is several channels
  Lanes lanes = Lanes::kOutputs;
  bool unfolds = false;       // im2col: tiles read unfolded windows, and not the halo itself
  bool on_amx = false;        // with Lanes::kPacked; see amx/strips.h
  bool may_halve = false;     // narrow panels; see kernels.h
  int64_t step_run = 1;       // a tap's steps are filled up with zeros to a multiple of this
  int64_t missing_terms = 0;  // that the last packed source lacks, which count as zeros
  ByteRuns runs = {};         // of the source
  int64_t lane_count = 1;
  int rows = 1;
  int vectors = 1;
  Coordinates region{1, 1, 1, 1};
  int64_t stack = 1;
  int64_t slice = 1;
  int64_t block_groups = 1;  // above 1 only with whole groups and a single slice
  int64_t block_panels = 1;
  int64_t block_phases = 1;
  int64_t pixel_pitch = 1;        // of the halo, in elements
  int64_t panels_pitch = 1;       // wgrad: likewise, of the copy of the target
  bool in_place = false;          // the source needs no padding or conversion, and is its own halo
  bool prefetches = false;        // the pixels, which are unlikely to be in any cache
  bool blocks_outermost = false;  // keeps a block's weights in cache, rather than a region's pixels
  // If set, no packed copy of the filter is shared. A thread packs its block's weights as it goes,
  // this many taps of a slice at a time, and uses them while they are in its cache.
  int64_t round_taps = 0;
  int64_t splits = 1;  // wgrad: ranges of regions that are summed apart

  static Tiling cheapest(const Problem& problem, const Hardware& hardware, const Form& form);
  Work work(const Problem& problem) const;
  int64_t scratch_elements(const Problem& problem, int threads) const;
  int64_t items(Pass pass) const {
    return blocks() * (pass == Pass::kWgrad ? slices() * splits : regions());
  }
  std::string describe() const;

  bool broadcasts() const { return cpu::broadcasts(lanes); }
  int64_t unfolded_pitch() const { return round_up(correlation.taps * slice, lane_count); }

  // With Lanes::kGroups, panels run across the groups as if there were one.
  int64_t groups() const { return lanes == Lanes::kGroups ? 1 : correlation.groups; }
  int64_t group_columns() const { return correlation.groups / groups() * correlation.targets; }
  int64_t vector_columns() const { return lanes == Lanes::kReduction ? 1 : lane_count; }
  int64_t panel_columns() const { return vectors * vector_columns(); }
  int halves_for(int64_t columns) const {
    const auto halves = static_cast<int>(ceil_div(2 * columns, lane_count));
    return may_halve && halves <= kMaxHalves ? halves : 0;
  }
  int64_t group_panels() const { return ceil_div(group_columns(), panel_columns()); }
  int64_t slices() const { return ceil_div(correlation.sources, slice); }
  Range nth_slice(int64_t n) const { return nth_piece(n, slice, correlation.sources); }

  // wgrad: rows of the copy of the target.
  int64_t panel_rows() const { return round_up(volume(region), on_amx ? kAmxSide : 1); }

  // What fprop and dgrad may read of their halo's memory.
  int64_t halo_reach(const Halo& halo) const {
    return halo.size() + (on_amx ? (kAmxSide - 1) * halo.least_pitch() : 0);
  }

  bool packs_in_cache() const { return round_taps > 0; }
  bool resumes() const {
    return slices() > 1 || (packs_in_cache() && round_taps < correlation.taps);
  }
  // Those of a region whose sums may have to wait in memory.
  int64_t kept_rows() const { return resumes() ? volume(region) : stack * rows; }
  int64_t round_size() const {
    return block_phases * block_groups * block_panels * round_taps * steps(slice) * vectors *
           lane_count;
  }

  // Iterations of the tile's loop that one tap takes over this many source channels.
  int64_t steps(int64_t channels) const {
    return lanes == Lanes::kReduction ? ceil_div(channels, lane_count)
                                      : round_up(channels, step_run);
  }

  // Elements of the halo from one such iteration to the next.
  int64_t step_pitch() const {
    if (lanes == Lanes::kGroups) return block_panels * panel_columns();
    return lanes == Lanes::kReduction ? lane_count : 1;
  }

  // Whether each lane of Lanes::kGroups reads the source channel of its own number.
  bool one_to_one() const { return correlation.sources == 1 && correlation.targets == 1; }

  int64_t halo_channels() const { return block_groups * steps(slice) * step_pitch(); }

  int64_t packed_panel_size() const {
    return correlation.taps * steps(correlation.sources) * vectors * lane_count;
  }

  int64_t packed_filter_size() const { return groups() * group_panels() * packed_panel_size(); }
  int64_t shared_filter_size() const { return packs_in_cache() ? 0 : packed_filter_size(); }

  // Elements that the sums of a block take, with this many rows of tiles.
  int64_t block_sums(int64_t tile_rows) const {
    return round_up(tile_rows, rows) * block_phases * block_groups * block_panels * panel_columns();
  }

  int64_t regions() const { return volume(grid_of(correlation.positions, region)); }
  Region nth_region(int64_t n) const { return cpu::nth_region(n, region, correlation.positions); }

  int64_t blocks() const { return volume(block_grid()); }
  Block nth_block(int64_t n) const;
  // fprop and dgrad: the numbers of its region and its block.
  std::pair<int64_t, int64_t> nth_item(int64_t n) const {
    return blocks_outermost ? std::pair(n % regions(), n / regions())
                            : std::pair(n / blocks(), n % blocks());
  }
  Block all_panels() const { return {{0, groups()}, {0, group_panels()}, {0, 1}}; }
  List<Panel> panels_of(const Block& block) const;
  Range columns_of(const Block& block) const;  // over all groups
  Channels channels_of(const Block& block, Range sources) const;

 private:
  Coordinates block_grid() const;
};

// Offsets within a halo of each (tap, step) over `channels` source channels.
inline List<int64_t> reduction_offsets(const Tiling& tiling, const List<int64_t>& tap_offsets,
                                       int64_t channels) {
  const int64_t steps = tiling.steps(channels);
  const int64_t pitch = tiling.step_pitch();
  List<int64_t> offsets(tap_offsets.size() * steps);
  int64_t* next = offsets.data();
  for (const int64_t tap : tap_offsets) {
    for (int64_t step = 0; step < steps; ++step) *next++ = tap + step * pitch;
  }
  return offsets;
}

}  // namespace jaxconv::cpu
