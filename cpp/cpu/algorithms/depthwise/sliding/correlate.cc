// The sliding fprop and dgrad. One thread owns a (block, region).

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/channel_table.h"
#include "cpu/algorithms/depthwise/sliding/walker.h"
#include "cpu/algorithms/program/runner.h"
#include "cpu/algorithms/row_epilogue.h"
#include "cpu/support/isa.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// The lower line's filter begins one row later than the upper one's.
void pack_four_rows(const Call& call, const Sliding& plan, const Kernels<int32_t>& kernels,
                    const List<Tap>& taps, Range block, int32_t* filter) {
  const auto [job, first] = sweep_of(plan, block, filter);
  const List<int8_t> zeros(job.channels);
  List<const void*> words(plan.line_words() * plan.lines * 4, zeros.data());
  for (int64_t line = 0; line < plan.lines; ++line) {
    for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
      const int64_t row = tap / plan.row_taps() + line;
      const int64_t word =
          line * plan.line_words() + row / 4 * plan.row_taps() + tap % plan.row_taps();
      words[4 * word + row % 4] = static_cast<const int8_t*>(call.b) +
                                  plan.correlation.filter_offset(taps[tap].index) + first;
    }
  }
  kernels.pack_rows({words.data(), std::ssize(words) / 4, plan.line_words(), job.channels, filter});
}

// One block of the filter. The last vector may overlap the one before, so it is copied apart.
template <class Acc>
void pack_block(const Call& call, const Sliding& plan, const Kernels<Acc>& kernels,
                const List<Tap>& taps, Range block, Acc* filter) {
  if constexpr (std::is_integral_v<Acc>) {
    if (plan.has_four_rows) return pack_four_rows(call, plan, kernels, taps, block, filter);
  }
  const Correlation& correlation = plan.correlation;
  const int64_t whole = std::min(block.end, plan.channels() / plan.lanes);
  List<int64_t> picks(plan.turns() > 1 ? plan.lanes : 0);
  for (int64_t turn = 0; turn < plan.turns(); ++turn) {
    for (int64_t lane = 0; lane < std::ssize(picks); ++lane) {
      picks[lane] = lane % plan.turns() * correlation.source_pitch +
                    correlation.column_offset(target_lane(plan, turn, lane));
    }
    for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
      for (const Range vectors : {Range{block.begin, whole}, Range{whole, block.end}}) {
        if (vectors.size() == 0) continue;
        kernels.copy({.source = call.b,
                      .type = call.problem.type,
                      .first = correlation.filter_offset(taps[tap].index) +
                               plan.first_channel(vectors.begin),
                      .row_pitch = plan.lanes,
                      .column_pitch = 1,
                      .picks = picks.empty() ? nullptr : picks.data(),
                      .target = filter + (vectors.begin - block.begin) * plan.filter_pitch() +
                                turn * plan.turn_pitch() + tap * plan.lanes,
                      .target_pitch = plan.filter_pitch(),
                      .rows = vectors.size(),
                      .columns = plan.lanes,
                      .padded_columns = plan.lanes});
      }
    }
  }
}

// The sums of a filter that only scales each channel are x itself, with w as the epilogue's scale.
template <class Acc>
void scale_channels(Call call, const Kernels<Acc>& kernels, const Pool& pool) {
  constexpr int64_t kRunElements = 1024;
  call.epilogue.scale = call.b;
  const int64_t channels = call.problem.result_channels();
  const int64_t pixels = call.problem.result_size() / channels;
  const int64_t run = ceil_div(kRunElements, channels);
  const int64_t runs = ceil_div(pixels, run);
  const RowEpilogue<Acc> epilogue(call, kernels, run, channels);
  const AlignedArray<Acc> last(run * channels);  // the epilogue reads whole vectors
  parallel_for(pool, runs, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const Range part = nth_piece(n, run, pixels);
      const Acc* x = static_cast<const Acc*>(call.a) + part.begin * channels;
      if (n + 1 == runs) std::copy_n(x, part.size() * channels, last.data());
      epilogue(n + 1 == runs ? last.data() : x, part.begin, part.size());
    }
  });
}

}  // namespace

template <class Acc>
void correlate(const Call& call, const Sliding& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  if (plan.only_scales(call.problem) && !call.epilogue.scale && !call.epilogue.tail) {
    return scale_channels(call, kernels, pool);
  }
  const Correlation& correlation = plan.correlation;
  const int64_t channels = plan.channels();
  const List<Tap> taps = taps_in_reading_order(correlation.dims);
  const Epilogue& epilogue = call.epilogue;
  const ChannelTable<Acc> table(call, {.channels = channels});

  const bool tile_can_store = (std::is_integral_v<Acc> || epilogue.type == call.problem.type) &&
                              !epilogue.c && fits_a_tile(epilogue);
  const Dim& row = correlation.dims.back();
  const auto sweeps = kernels_for(kernels.sliding, call, plan);
  const auto two_line_sweeps =
      plan.lines == 2 ? kernels_for(kernels.sliding_two_lines[row.taps() / 2 - 1], call, plan)
                      : sweeps;
  const int64_t line_sums = plan.stack * kMaxRows * channels;
  const int64_t regions = plan.regions();
  Acc* const prepared = const_cast<Acc*>(static_cast<const Acc*>(call.prepared));  // only read
  // A phase or a dilation leaves gaps between a tile's pixels, and a tail is faster without those.
  const bool has_gaps = row.target_step() * plan.tap_spacing() > 1;
  const bool waits_for_rows = has_gaps && plan.blocks == 1 && epilogue.tail;
  const Ledger ledger(call.epilogue.tail, pool);
  share_out(pool, plan.blocks * regions, [&](const Share& share) {
    Walker<Acc> walker(call, plan, taps, epilogue.result);
    Runner tail(ledger, share);
    const Scratch<Acc> sums(Use::kSums, plan.lines * line_sums);
    const List<int64_t> rows = multiples_of(walker.target_step() * channels, plan.stack * kMaxRows);
    const Scratch<Acc> filter(Use::kPanels, plan.block_size());
    Range packed;
    share.for_each([&](int64_t item) {
      const Range block = plan.nth_block(item / regions);
      if (!prepared && std::exchange(packed, block) != block)
        pack_block(call, plan, kernels, taps, block, filter.data());
      auto [job, first] = sweep_of(
          plan, block, prepared ? prepared + block.begin * plan.filter_pitch() : filter.data());
      job.per_channel = table.from(first);
      job.activation = epilogue.activation;
      job.leak = static_cast<Acc>(epilogue.leak);
      job.has_pairs = current_isa().has_pairs;
      job.flipped_bits = kernels.offsets_bytes == call.fill.is_unsigned ? 0 : four_times(INT8_MIN);
      job.sums = tile_can_store ? nullptr : sums.data();
      job.target_pitch = tile_can_store ? rows[1] : channels;
      job.line_pitch = tile_can_store ? row.target() * channels : line_sums;
      const auto run_tile = [&, first = first](Sweep<Acc>& tile, int64_t pixel) {
        tile.target = static_cast<char*>(epilogue.result) +
                      (pixel * channels + first) * bytes_of(epilogue.type);
        const int64_t height = Sliding::height_for(tile.positions, tile.lines);
        (tile.lines == 2 ? two_line_sweeps : sweeps)[height](tile);
        const int64_t positions = tile.tiles * tile.positions;
        for (int line = 0; line < tile.lines; ++line, pixel += row.target()) {
          if (!tile_can_store) {
            kernels.apply_epilogue({.epilogue = &epilogue,
                                    .sums = tile.sums + line * line_sums,
                                    .sums_pitch = channels,
                                    .per_channel = tile.per_channel,
                                    .first = pixel * channels + first,
                                    .result_rows = rows.data(),
                                    .rows = positions,
                                    .columns = tile.channels});
          }
          if (!waits_for_rows) tail.add(pixel * channels, std::span(rows).first(positions));
        }
      };
      tail.start(item % regions, {first, first + job.channels});
      walker.walk(nth_region(item % regions, plan.region, correlation.positions), job, first,
                  run_tile, [&](Range pixels) {
                    if (waits_for_rows) tail.add(pixels.begin * channels, pixels.size());
                  });
      tail.finish();
    });
  });
  ledger.close();
}

template <class Acc>
void pack_filter(const Call& call, const Sliding& plan, const Kernels<Acc>& kernels, Acc* memory) {
  pack_block(call, plan, kernels, taps_in_reading_order(plan.correlation.dims), {0, plan.vectors()},
             memory);
}

template void pack_filter(const Call&, const Sliding&, const Kernels<float>&, float*);
template void pack_filter(const Call&, const Sliding&, const Kernels<double>&, double*);
template void pack_filter(const Call&, const Sliding&, const Kernels<int32_t>&, int32_t*);
template void correlate(const Call&, const Sliding&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const Sliding&, const Kernels<double>&, const Pool&);
template void correlate(const Call&, const Sliding&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
