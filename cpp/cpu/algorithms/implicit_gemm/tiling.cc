#include "cpu/algorithms/implicit_gemm/plan.h"

namespace jaxconv::cpu {

std::string Tiling::describe() const {
  using std::to_string;
  constexpr const char* kLanes[] = {"channels", "groups", "the reduction", "rows",
                                    "channels with packed terms"};
  return "tiles of " + to_string(rows) + "x" + to_string(vectors) + " vectors along " +
         kLanes[static_cast<int>(lanes)] + (on_amx ? " on AMX, " : ", ") + to_string(regions()) +
         " regions of " + cpu::to_string(region) + ", " + to_string(blocks()) + " blocks, " +
         to_string(slices()) + " slices" +
         (splits > 1 ? ", " + to_string(splits) + " splits" : "") +
         (in_place ? ", read in place" : "") + (packs_in_cache() ? ", packed in cache" : "");
}

Coordinates Tiling::block_grid() const {
  return {1, ceil_div(groups(), block_groups), ceil_div(group_panels(), block_panels),
          ceil_div(correlation.phases, block_phases)};
}

Block Tiling::nth_block(int64_t n) const {
  const Coordinates at = unravel(n, block_grid());
  return {nth_piece(at[1], block_groups, groups()), nth_piece(at[2], block_panels, group_panels()),
          nth_piece(at[3], block_phases, correlation.phases)};
}

List<Panel> Tiling::panels_of(const Block& block) const {
  List<Panel> panels;
  panels.reserve(block.groups.size() * block.panels.size());
  for (int64_t group = block.groups.begin; group < block.groups.end; ++group) {
    for (int64_t panel = block.panels.begin; panel < block.panels.end; ++panel) {
      const Range columns = nth_piece(panel, panel_columns(), group_columns());
      panels.push_back({.index = group * group_panels() + panel,
                        .column = group * group_columns() + columns.begin,
                        .columns = columns.size(),
                        .vectors = static_cast<int>(ceil_div(columns.size(), vector_columns())),
                        .halves = halves_for(columns.size()),
                        .halo_offset = lanes == Lanes::kGroups
                                           ? (panel - block.panels.begin) * panel_columns()
                                           : (group - block.groups.begin) * correlation.sources});
    }
  }
  return panels;
}

Range Tiling::columns_of(const Block& block) const {
  return {block.groups.begin * group_columns() + block.panels.begin * panel_columns(),
          (block.groups.end - 1) * group_columns() +
              std::min(group_columns(), block.panels.end * panel_columns())};
}

Channels Tiling::channels_of(const Block& block, Range sources) const {
  if (lanes != Lanes::kGroups) {
    const int64_t count = (block.groups.size() - 1) * correlation.sources + sources.size();
    return {block.groups.begin * correlation.sources + sources.begin,
            count,
            steps(count) * step_pitch(),
            {}};
  }
  const int64_t first = block.panels.begin * panel_columns();
  const int64_t count = std::min(step_pitch(), group_columns() - first);
  if (one_to_one()) return {first, count, round_up(count, lane_count), {}};

  // One plane per source channel of a group, in which each lane has the value that it needs.
  const int64_t first_group = first / correlation.targets;
  Channels planes{first_group * correlation.sources, halo_channels(), halo_channels(), {}};
  planes.picks.reserve(planes.count);
  for (int64_t source = 0; source < correlation.sources; ++source) {
    for (int64_t lane = 0; lane < step_pitch(); ++lane) {
      const int64_t group = (first + std::min(lane, count - 1)) / correlation.targets;
      planes.picks.push_back((group - first_group) * correlation.sources + source);
    }
  }
  return planes;
}

}  // namespace jaxconv::cpu
