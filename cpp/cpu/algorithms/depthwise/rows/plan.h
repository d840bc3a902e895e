// For layers with so few channels on both sides that they would leave most lanes idle. Lanes hold
// neighbouring positions of a row instead.
//
// A region's halo is split into planes, one per channel and stride residue, so that those
// neighbours are adjacent in memory. A row that is not whole vectors ends with one that overlaps
// the one before.
#pragma once

#include <string>
#include <string_view>

#include "cpu/algorithms/halo.h"
#include "cpu/planning/correlation.h"
#include "cpu/planning/costs.h"

namespace jaxconv::cpu {

struct AlongRows {
  Correlation correlation;
  int64_t lanes = 1;
  int registers = 1;
  Coordinates region{1, 1, 1,
                     1};  // at most; rows are shared evenly, so that each part fills a vector
  int64_t splits = 1;     // wgrad: ranges of regions that are summed apart

  static std::string_view refusal(const Problem& problem, const Hardware& hardware);
  static AlongRows cheapest(const Problem& problem, const Hardware& hardware);
  Work work(const Problem& problem) const;
  int64_t scratch_elements(const Problem& problem, int threads) const;
  int64_t items(Pass pass) const { return pass == Pass::kWgrad ? splits : regions(); }
  std::string describe() const;

  int64_t regions() const { return volume(grid_of(correlation.positions, region)); }
  Halo halo() const { return {correlation.dims, region, source_channels()}; }
  Region nth_region(int64_t n) const;
  int64_t region_vectors() const {
    return volume(region) / region.back() * ceil_div(region.back(), lanes);
  }
  int64_t source_channels() const { return correlation.groups * correlation.sources; }
  int64_t target_channels() const { return correlation.groups * correlation.targets; }
};

}  // namespace jaxconv::cpu
