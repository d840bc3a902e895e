// For layers with so few channels on both sides that they would leave most lanes idle. Lanes hold
// neighbouring positions of a row instead.
//
// A region's halo is split into planes, one per channel and stride residue, so that those
// neighbours are adjacent in memory. A row that is not whole vectors ends with one that overlaps
// the one before.
//
// Arrays with their channels first are *planar* already. There each group of each sample counts as
// an image of its own, so only a group's channels need be few.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "cpu/algorithms/halo.h"
#include "cpu/support/correlation.h"
#include "cpu/support/costs.h"

namespace jaxconv::cpu {

struct AlongRows {
  Correlation correlation;  // of one image, if it is planar
  bool planar = false;
  int64_t images = 1;
  int64_t lanes = 1;
  int registers = 1;
  // At most. Rows are shared evenly, so that each part fills a vector.
  Coordinates region{1, 1, 1, 1};
  int64_t splits = 1;  // wgrad: ranges of regions that are summed apart

  static std::string_view refusal(const Problem& problem, const Hardware& hardware, bool planar);
  static AlongRows cheapest(const Problem& problem, const Hardware& hardware, bool planar);
  Work work(const Problem& problem) const;
  int64_t scratch_elements(const Problem& problem, int threads) const;
  int64_t items(Pass pass) const { return pass == Pass::kWgrad ? splits : regions(); }
  std::string describe() const;

  int64_t image_regions() const { return volume(grid_of(correlation.positions, region)); }
  int64_t regions() const { return images * image_regions(); }
  std::pair<int64_t, Region> nth_region(int64_t n) const;  // with its image
  Halo halo() const { return {correlation.dims, region, side_by_side(source_channels())}; }
  int64_t halo_size() const { return halo().size() * (planar ? source_channels() : 1); }
  int64_t plane_pitch() const { return spread(round_up(volume(region), lanes), sizeof(float)); }
  int64_t region_vectors() const {
    return volume(region) / region.back() * ceil_div(region.back(), lanes);
  }
  int64_t side_by_side(int64_t channels) const { return planar ? 1 : channels; }
  int64_t source_channels() const { return correlation.groups * correlation.sources; }
  int64_t target_channels() const { return correlation.groups * correlation.targets; }
};

}  // namespace jaxconv::cpu
