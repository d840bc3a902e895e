// The sliding wgrad. One thread owns a (block, split), and splits are added in order.
#include <algorithm>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/depthwise/sliding/walker.h"
#include "cpu/algorithms/splits.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// From one vector's [turn][tap][source lane] to [source channel of the group][tap][target lane].
template <class Acc>
void unturn(const Sliding& plan, const Acc* from, Acc* to) {
  for (int64_t turn = 0; turn < plan.turns(); ++turn) {
    for (int64_t lane = 0; lane < plan.lanes; ++lane) {
      const Acc* source = from + turn * plan.turn_pitch() + lane;
      Acc* target = to + lane % plan.turns() * plan.turn_pitch() + target_lane(plan, turn, lane);
      for (int64_t at = 0; at < plan.turn_pitch(); at += plan.lanes) target[at] = source[at];
    }
  }
}

}  // namespace

template <class Acc>
void filter_gradient(const Call& call, const Sliding& plan, const Kernels<Acc>& kernels,
                     const Pool& pool) {
  // Sums move up a level after this many additions, which keeps float32 accurate.
  constexpr int64_t kTilesPerRound = 32;
  constexpr int64_t kRoundsPerEra = 128;
  const Correlation& correlation = plan.correlation;
  const int64_t channels = plan.channels();
  const List<Tap> taps = taps_in_reading_order(correlation.dims);
  const int64_t size = plan.vectors() * plan.filter_pitch();
  const Scratch<Acc> totals(Use::kShared, plan.splits * size);
  const auto sweeps = kernels_for(kernels.sliding_gradient, call, plan);

  share_out(pool, plan.blocks * plan.splits, [&](const Share& share) {
    Walker<Acc> walker(call, plan, taps, call.b);
    share.for_each([&](int64_t item) {
      const int64_t split = item % plan.splits;
      const Range block = plan.nth_block(item / plan.splits);
      auto [job, first] =
          sweep_of(plan, block, totals.data() + split * size + block.begin * plan.filter_pitch());
      const int64_t count = ceil_div(job.channels, plan.lanes) * plan.filter_pitch();
      const Scratch<Acc> levels(Use::kSums, 2 * count);
      Acc* const total = std::exchange(job.filter, levels.data());
      Acc* const era = levels.data() + count;
      std::fill_n(total, count, Acc{0});
      std::fill_n(levels.data(), 2 * count, Acc{0});
      const auto move_up = [&](Acc* from, Acc* to) {
        kernels.add(from, to, count);
        std::fill_n(from, count, Acc{0});
      };

      job.target_pitch = walker.target_step() * channels;
      int64_t tiles = 0;
      const Range regions = nth_share(split, plan.splits, plan.regions());
      for (int64_t region = regions.begin; region < regions.end; ++region) {
        walker.walk(nth_region(region, plan.region, correlation.positions), job, first,
                    [&, first = first](Sweep<Acc>& tile, int64_t pixel) {
                      const int64_t at = (pixel * channels + first) * bytes_of(call.problem.type);
                      tile.target =
                          const_cast<char*>(static_cast<const char*>(call.b)) + at;  // only read
                      sweeps[Sliding::height_for(tile.positions)](tile);
                      if (++tiles % kTilesPerRound == 0) move_up(levels.data(), era);
                      if (tiles % (kTilesPerRound * kRoundsPerEra) == 0) move_up(era, total);
                    });
      }
      kernels.add(levels.data(), era, count);
      kernels.add(era, total, count);
    });
  });

  List<int64_t> rows;
  for (int64_t source = 0; source < plan.turns(); ++source) {
    for (const Tap& tap : taps)
      rows.push_back(correlation.filter_offset(tap.index) + source * correlation.source_pitch);
  }
  add_up_splits(pool, totals.data(), plan.splits, size, kernels.add);
  parallel_for(pool.for_streaming(size), plan.vectors(), [&](int64_t begin, int64_t end) {
    const AlignedArray<Acc> ordered(plan.filter_pitch());
    for (int64_t vector = begin; vector < end; ++vector) {
      const Acc* const sums = totals.data() + vector * plan.filter_pitch();
      if (plan.turns() > 1) unturn(plan, sums, ordered.data());
      const int64_t overlap = vector * plan.lanes - plan.first_channel(vector);
      kernels.apply_epilogue({.epilogue = &call.epilogue,
                              .sums = (plan.turns() > 1 ? ordered.data() : sums) + overlap,
                              .sums_pitch = plan.lanes,
                              .per_channel = {},
                              .first = vector * plan.lanes,
                              .result_rows = rows.data(),
                              .rows = std::ssize(rows),
                              .columns = plan.lanes - overlap});
    }
  });
}

template void filter_gradient(const Call&, const Sliding&, const Kernels<float>&, const Pool&);
template void filter_gradient(const Call&, const Sliding&, const Kernels<double>&, const Pool&);

}  // namespace jaxconv::cpu
