#include "cpu/algorithms/implicit_gemm/balance.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kManyItems = 32;

// These were tuned on whole models at batch 1.
constexpr double kItemCycles = 1500;
constexpr double kWeightsVectorCycles = 3;
constexpr double kPixelsVectorCycles = 2;
constexpr double kForeignPixelsVectorCycles = 3;
constexpr double kSharedWeightsVectorCycles = 1;

}  // namespace

bool has_few_items(const Tiling& tiling, const Problem& problem, const Hardware& hardware) {
  return hardware.threads > 1 && !hardware.has_many_threads() && tiling.broadcasts() &&
         tiling.items(problem.pass) < kManyItems;
}

double elapsed_cycles(const Tiling& tiling, const Problem& problem, const Hardware& hardware) {
  const int64_t items = tiling.items(problem.pass);
  // Each region fetches its block's weights from the outer caches, and each block its pixels.
  const double weights = real(tiling.regions()) * real(tiling.packed_filter_size());
  const double pixels =
      real(ceil_div(tiling.group_panels(), tiling.block_panels)) *
      real(volume(tiling.correlation.positions)) *
      real(tiling.groups() * tiling.correlation.sources * tiling.correlation.live_taps());
  const Work rates = fitted_rates(hardware, "channels", problem.pass);
  double cycles =
      tiling.work(problem).cycles(rates) / rates.products + real(items) * kItemCycles +
      (weights * kWeightsVectorCycles + pixels * kPixelsVectorCycles) / real(tiling.lane_count);
  // A thread has the pixels of its own regions in its cache, and the next layer wants them there.
  // Threads that share out the blocks instead fetch fewer weights from far.
  const bool is_by_blocks =
      tiling.blocks() > 1 && (tiling.blocks_outermost || tiling.regions() == 1);
  const double foreign =
      is_by_blocks ? real(problem.x_size() + problem.y_size()) * kForeignPixelsVectorCycles
                   : real(tiling.packed_filter_size()) * kSharedWeightsVectorCycles;
  cycles += foreign / real(tiling.lane_count);
  if (items > 2 * kManyItems) return cycles;
  List<double> sizes;
  for (int64_t item = 0; item < items; ++item) {
    const auto [region, index] = tiling.nth_item(item);
    const Block block = tiling.nth_block(index);
    sizes.push_back(real(volume(tiling.nth_region(region).extents) * block.phases.size() *
                         ceil_div(tiling.columns_of(block).size(), tiling.lane_count)));
  }
  return cycles * hardware.stretch(sizes);
}

}  // namespace jaxconv::cpu
