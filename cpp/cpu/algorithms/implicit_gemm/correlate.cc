// fprop and dgrad. A tile's rows are positions, and its loop runs over taps and source channels.
#include <optional>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/amx/strips.h"
#include "cpu/algorithms/implicit_gemm/byte_offsets.h"
#include "cpu/algorithms/implicit_gemm/lookahead.h"
#include "cpu/algorithms/implicit_gemm/shared_tiling.h"
#include "cpu/algorithms/program/runner.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// Neighbouring tiles of one height, which one call of the kernel takes.
struct Stack {
  Range rows;
  int64_t height;
};

// One thread's state. Tables are rebuilt only when the block or the shape of the region changes.
template <class Acc>
class Worker {
 public:
  Worker(const SharedTiling<Acc>& shared, const Ledger& ledger, const Share& share)
      : shared_(shared),
        tiling_(shared.tiling),
        slices_(tiling_.slices()),
        resumes_(tiling_.resumes()),
        band_sums_(round_up(tiling_.kept_rows(), tiling_.rows) * tiling_.panel_columns()),
        packs_(tiling_.packs_in_cache() && !shared.call.prepared),
        halo_(Use::kHalo, tiling_.halo_reach(shared.halo)),
        unfolded_(Use::kUnfolded,
                  tiling_.unfolds ? volume(tiling_.region) * tiling_.unfolded_pitch() : 0),
        sums_(Use::kSums, tiling_.block_sums(tiling_.kept_rows())),
        weights_(Use::kPanels, tiling_.round_size()),
        tail_(ledger, share) {
    if (tiling_.on_amx) amx_.emplace(shared.kernels);
    if (tiling_.prefetches) tail_operands_ = tail_.hand_over_prefetching();
  }

  void run(int64_t item) {
    const auto [region_index, block_index] = tiling_.nth_item(item);
    const Region region = tiling_.nth_region(region_index);
    if (region.extents != extents_) list_rows(region.extents);
    if (block_index != block_index_) list_bands(block_index);
    tail_.start(region_index * tiling_.blocks() + block_index, tiling_.columns_of(block_));
    for (int64_t slice = 0; slice < slices_; ++slice) run_slice(region, tiling_.nth_slice(slice));
    if (tail_waits_) hand_rows_to_tail(region);
    tail_.finish();
  }

 private:
  void list_rows(const Coordinates& extents) {
    extents_ = extents;
    halo_rows_.resize(volume(extents));
    target_rows_.resize(volume(extents));
    row_edges_.resize(volume(extents));
    const int64_t width = extents.back();
    const int64_t halo_step = shared_.halo.position_offset({0, 0, 0, 1});
    const int64_t target_step = shared_.position_pitches.back();
    int64_t first = 0;
    for_each_row(extents, [&](const Coordinates& at) {
      const int64_t halo = shared_.halo.position_offset(at);
      const int64_t target = dot(at, shared_.position_pitches);
      const AxisMask edges = axes_where([&](int i) { return at[i] == extents[i] - 1; });
      for (int64_t i = 0; i < width; ++i) {
        halo_rows_[first + i] = halo + i * halo_step;
        target_rows_[first + i] = target + i * target_step;
        row_edges_[first + i] = edges;
      }
      first += width;
      row_edges_[first - 1] |= 1U << (kAxes - 1);
    });
    if (tiling_.unfolds) {
      windows_ = std::exchange(halo_rows_, multiples_of(tiling_.unfolded_pitch(), volume(extents)));
    }
    list_stacks();
  }

  // The rows are shared evenly, since a low tile cannot hide the latency of its sums.
  void list_stacks() {
    const int64_t positions = std::ssize(halo_rows_);
    const int64_t tiles = ceil_div(positions, tiling_.rows);
    const int64_t low = positions / tiles;
    const int64_t tall_rows = positions % tiles * (low + 1);
    stacks_.clear();
    strips_.clear();
    for (int64_t row = 0; row < positions; row = stacks_.back().rows.end) {
      if (amx_) {
        strips_.push_back(
            first_strips(std::span(halo_rows_).subspan(row), shared_.halo.least_pitch()));
        stacks_.push_back({{row, row + strips_.back().rows}, strips_.back().rows});
      } else {
        const auto [height, end] =
            row < tall_rows ? std::pair(low + 1, tall_rows) : std::pair(low, positions);
        stacks_.push_back({{row, std::min(row + tiling_.stack * height, end)}, height});
      }
    }
  }

  void list_bands(int64_t block_index) {
    block_index_ = block_index;
    block_ = tiling_.nth_block(block_index);
    channels_ = tiling_.channels_of(block_, tiling_.nth_slice(0));
    bands_.clear();
    panels_ = tiling_.panels_of(block_);
    most_taps_ = 1;
    const Coordinates phases = shared_.dims.each(&Dim::phases);
    tail_waits_ = shared_.call.epilogue.tail && phases.back() > 1 &&
                  tiling_.block_phases % phases.back() == 0 &&
                  tiling_.columns_of(block_).size() == shared_.call.problem.result_channels();
    for (int64_t index = block_.phases.begin; index < block_.phases.end; ++index) {
      const Coordinates phase = unravel(index, phases);
      const Range taps = taps_of(shared_.filter.taps(), index);
      const AxisMask overhang = axes_where([&](int i) {
        const Dim& dim = shared_.dims[i];
        return (dim.positions() - 1) * dim.target_step() + phase[i] >= dim.target();
      });
      most_taps_ = std::max(most_taps_, taps.size());
      for (const Panel& panel : panels_) {
        bands_.push_back(
            {panel, taps, dot(phase, shared_.target_pitches) + panel.column, overhang, {}});
      }
    }
  }

  const Acc* halo_for(const Region& region, Range sources) {
    if (slices_ > 1) channels_ = tiling_.channels_of(block_, sources);
    if (tiling_.in_place) {
      return static_cast<const Acc*>(shared_.source.data) +
             shared_.halo.position_offset(region.origin) + channels_.first;
    }
    shared_.halo.fill(shared_.kernels, shared_.source, region, channels_, halo_.data());
    if (!shared_.unfolded) return halo_.data();
    shared_.kernels.im2col(shared_.unfolded->windows(halo_.data(), windows_, unfolded_.data()));
    return unfolded_.data();
  }

  void run_slice(const Region& region, Range sources) {
    const Acc* halo = halo_for(region, sources);
    const int64_t round_taps = tiling_.packs_in_cache() ? tiling_.round_taps : most_taps_;
    for (int64_t tap = 0; tap < most_taps_; tap += round_taps) {
      aim_tiles(halo, sources, {tap, tap + round_taps});
      if (tiling_.packs_in_cache() && !amx_) look_ahead_to_weights(sources, tap + round_taps);
      if (tiling_.broadcasts() && !amx_) join_bands();
      if constexpr (std::is_integral_v<Acc>) {
        if (tiling_.lanes == Lanes::kPacked && !amx_ && shared_.kernels.offsets_bytes)
          cancel_offsets(shared_, bands_, biases_);
      }
      run_round(region, halo,
                sources.end == tiling_.correlation.sources && tap + round_taps >= most_taps_);
    }
  }

  // `round` counts from the first tap of each band's phase.
  void aim_tiles(const Acc* halo, Range sources, Range round) {
    const bool last_slice = sources.end == tiling_.correlation.sources;
    const int64_t* steps = (last_slice ? shared_.last_steps : shared_.steps).data();
    const int64_t tap_steps = tiling_.steps(sources.size());
    const int64_t pitch = tiling_.round_taps * tap_steps * tiling_.vectors * tiling_.lane_count;
    for (size_t i = 0; i < bands_.size(); ++i) {
      Band<Acc>& band = bands_[i];
      const Range taps{std::min(band.taps.end, band.taps.begin + round.begin),
                       std::min(band.taps.end, band.taps.begin + round.end)};
      Acc* const packed = weights_.data() + i * pitch;
      if (packs_ && i % panels_.size() == 0) {
        shared_.filter.pack_round(panels_, sources, taps, packed, pitch);
      }
      band.tile = {
          .a = halo + band.panel.halo_offset,
          .rows = nullptr,
          .steps = steps + taps.begin * tap_steps,
          .depth = taps.size() * tap_steps,
          .b = packs_ ? packed : shared_.filter.weights(band.panel, sources, taps.begin),
          .b_pitch = band.panel.vectors * tiling_.lane_count,
          .ahead = {},
          .sums = nullptr,
          .resume = sources.begin > 0 || round.begin > 0,
          .result = nullptr,
          .residual = nullptr,
          .rounds = shared_.tile_converts,
          .result_rows = nullptr,
          .plane_pitch = 0,
          .per_channel = shared_.table.from(band.panel.column),
          .activation = shared_.call.epilogue.activation,
          .leak = static_cast<Acc>(shared_.call.epilogue.leak),
          .missing_lanes = band.panel.vectors * tiling_.vector_columns() - band.panel.columns,
          .sums_pitch = band_sums_};
    }
  }

  // Whole panels of one group and one phase read the same rows.
  void join_bands() {
    for (int64_t i = std::ssize(bands_) - 2; i >= 0; --i) {
      Band<Acc>& band = bands_[i];
      const Band<Acc>& next = bands_[i + 1];
      const bool joins = band.tile.depth <= kMaxPiecewiseTerms && next.tile.a == band.tile.a &&
                         next.panel.columns == tiling_.panel_columns() &&
                         next.panel.column == band.panel.column + tiling_.panel_columns();
      band.run = joins ? next.run + 1 : 1;
      band.tile.panel_pitch = next.tile.b - band.tile.b;
    }
  }

  // To the round that starts at `tap`, or else to the next slice or the next block.
  void look_ahead_to_weights(Range sources, int64_t tap) {
    lookahead_.clear();
    Block block = block_;
    if (tap >= most_taps_) {
      tap = 0;
      const int64_t slice = ceil_div(sources.end, tiling_.slice) % slices_;
      if (slice == 0 && block_index_ + 1 == tiling_.blocks()) return;
      if (slice == 0) block = tiling_.nth_block(block_index_ + 1);
      sources = tiling_.nth_slice(slice);
    }
    const List<Tap>& all = shared_.filter.taps();
    for (int64_t phase = block.phases.begin; phase < block.phases.end; ++phase) {
      const Range of_phase = taps_of(all, phase);
      const int64_t first = of_phase.begin + tap;
      const int64_t count = std::min(of_phase.end - first, tiling_.round_taps);
      if (packs_) {
        const int64_t end =
            first + (shared_.call.problem.taps_last ? std::min<int64_t>(count, 1) : count);
        for (int64_t i = first; i < end; ++i)
          lookahead_.add(shared_.filter.rows_in_w(i, sources, tiling_.columns_of(block)));
      } else if (count > 0) {
        for (const Panel& panel : tiling_.panels_of(block)) {
          const Acc* start = shared_.filter.weights(panel, sources, first);
          const Acc* end = shared_.filter.weights(panel, sources, first + count);
          lookahead_.add({start, sizeof(Acc), 0, end - start});
        }
      }
    }
    lookahead_.spread_over(steps_of_all_bands() * ceil_div(std::ssize(halo_rows_), tiling_.rows));
  }

  void run_round(const Region& region, const Acc* halo, bool is_last) {
    const int64_t origin = dot(region.origin, shared_.position_pitches);
    const AxisMask region_edges = axes_where([&](int i) {
      return region.origin[i] + region.extents[i] == tiling_.correlation.positions[i];
    });
    const Epilogue& epilogue = shared_.call.epilogue;

    // The rows' part of the halo stays in L1 while the block's weights stream past from L2.
    for (size_t n = 0; n < stacks_.size(); ++n) {
      const auto [rows, height] = stacks_[n];
      if (tiling_.prefetches) look_ahead_to_pixels(n, halo, origin, is_last);
      for (size_t i = 0; i < bands_.size(); i += bands_[i].run) {
        Band<Acc>& band = bands_[i];
        Tile<Acc>& tile = band.tile;
        const AxisMask missing = band.overhang & region_edges;
        const bool stores = is_last && shared_.tile_can_store &&
                            (tile.missing_lanes == 0 || shared_.tile_masks) &&
                            !any_row_at(rows, missing);
        const int64_t first = origin + band.target_offset;
        const int64_t width = band.panel.vectors * tiling_.vector_columns();
        tile.rows = &halo_rows_[rows.begin];
        tile.tiles = rows.size() / height;
        tile.panels = band.run;
        tile.sums = sums_.data() + (resumes_ ? i * band_sums_ + rows.begin * width : 0);
        tile.result =
            stores ? static_cast<char*>(epilogue.result) + first * shared_.result_bytes : nullptr;
        tile.residual =
            stores && epilogue.c ? static_cast<const Acc*>(epilogue.c) + first : nullptr;
        tile.result_rows = &target_rows_[rows.begin];
        tile.ahead = lookahead_.take(tile.depth, tile.tiles * tile.panels);
        amx_ ? amx_->multiply(tile, strips_[n], band.panel.vectors)
             : shared_.multiply(tile, band.panel, height);
        for (int64_t panel = 0; is_last && !stores && panel < band.run; ++panel)
          apply_epilogue(bands_[i + panel], tile.sums + panel * band_sums_, rows, origin, missing);
      }
      if (is_last && epilogue.tail && !tail_waits_) hand_to_tail(rows, origin, region_edges);
    }
  }

  // A phase's first band stands for all of its panels.
  void hand_to_tail(Range rows, int64_t origin, AxisMask region_edges) {
    for (size_t i = 0; i < bands_.size(); i += panels_.size()) {
      const Band<Acc>& band = bands_[i];
      const int64_t first = origin + band.target_offset - band.panel.column;
      const AxisMask missing = band.overhang & region_edges;
      const int64_t step = any_row_at(rows, missing) ? 1 : rows.size();
      for (int64_t row = rows.begin; row < rows.end; row += step) {
        if ((row_edges_[row] & missing) == 0)
          tail_.add(first, std::span(target_rows_).subspan(row, step));
      }
    }
  }

  // The phases along the last axis fill each other's gaps, and a tail is faster on whole rows.
  void hand_rows_to_tail(const Region& region) {
    const Dims& dims = shared_.dims;
    const Coordinates phases = dims.each(&Dim::phases);
    for_each_row(region.extents, [&](const Coordinates& at) {
      for (int64_t index = block_.phases.begin; index < block_.phases.end; index += phases.back()) {
        Coordinates pixel = unravel(index, phases);
        for (int i = 0; i < kAxes; ++i) pixel[i] += (region.origin[i] + at[i]) * phases[i];
        if (pixel[1] >= dims[1].target() || pixel[2] >= dims[2].target()) continue;
        tail_.add_row(
            dot(pixel, shared_.target_pitches),
            std::min(region.extents.back() * phases.back(), dims.back().target() - pixel.back()));
      }
    });
  }

  // To the sources and the results of the next stack, and to what this one's tail will read.
  void look_ahead_to_pixels(size_t n, const Acc* halo, int64_t origin, bool is_last) {
    const auto [rows, height] = stacks_[n];
    const Range next = n + 1 < stacks_.size() ? stacks_[n + 1].rows : Range{};
    const auto add = [&](Lookahead::Rows row, const List<int64_t>& offsets, Range some) {
      for (int64_t begin = some.begin, end = 0; begin < some.end; begin = end) {
        const int64_t last = some.end - 1;
        const bool is_one_run = offsets[last] - offsets[begin] == (last - begin) * row.length;
        end = is_one_run ? some.end : begin + 1;
        while (end < some.end && offsets[end] == offsets[end - 1] + row.length) ++end;
        lookahead_.add(
            {row.array, row.element_bytes, row.first + offsets[begin], (end - begin) * row.length});
      }
    };
    lookahead_.clear();
    if (tiling_.in_place) add({halo, sizeof(Acc), 0, channels_.count}, halo_rows_, next);
    const Epilogue& epilogue = shared_.call.epilogue;
    const int64_t columns = tiling_.columns_of(block_).size();
    for (size_t i = 0; is_last && i < bands_.size(); i += panels_.size()) {
      const int64_t first = origin + bands_[i].target_offset;
      for (const Array* each : tail_operands_)
        add({each->data, bytes_of(each->type), first, columns}, target_rows_, rows);
      for (const void* each : {epilogue.c, static_cast<const void*>(epilogue.result)}) {
        if (each) add({each, shared_.result_bytes, first, columns}, target_rows_, next);
      }
    }
    lookahead_.spread_over(steps_of_all_bands() * (rows.size() / height));
  }

  int64_t steps_of_all_bands() const {
    int64_t steps = 0;
    for (const Band<Acc>& band : bands_) steps += band.tile.depth;
    return steps;
  }

  void apply_epilogue(const Band<Acc>& band, const Acc* sums, Range rows, int64_t origin,
                      AxisMask missing) const {
    Store<Acc> job{.epilogue = &shared_.call.epilogue,
                   .sums = sums,
                   .sums_pitch = band.panel.vectors * tiling_.vector_columns(),
                   .per_channel = band.tile.per_channel,
                   .first = origin + band.target_offset,
                   .result_rows = &target_rows_[rows.begin],
                   .rows = rows.size(),
                   .columns = band.panel.columns};
    if (!any_row_at(rows, missing)) return shared_.kernels.apply_epilogue(job);
    job.rows = 1;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if ((row_edges_[row] & missing) == 0) shared_.kernels.apply_epilogue(job);
      job.sums += job.sums_pitch;
      ++job.result_rows;
    }
  }

  bool any_row_at(Range rows, AxisMask edges) const {
    return edges != 0 && std::any_of(row_edges_.begin() + rows.begin, row_edges_.begin() + rows.end,
                                     [&](AxisMask row) { return (row & edges) != 0; });
  }

  template <class Predicate>
  static AxisMask axes_where(const Predicate& holds) {
    AxisMask mask = 0;
    for (int i = 0; i < kAxes; ++i) mask |= holds(i) ? 1U << i : 0;
    return mask;
  }

  const SharedTiling<Acc>& shared_;
  const Tiling& tiling_;
  const int64_t slices_;
  const bool resumes_;
  const int64_t band_sums_;  // elements of `sums_` for each band
  const bool packs_;         // each round of weights
  Scratch<Acc> halo_;
  Scratch<Acc> unfolded_;
  Scratch<Acc> sums_;
  Scratch<Acc> weights_;  // of one round, if it packs them
  Lookahead lookahead_;
  Runner tail_;
  List<const Array*> tail_operands_;  // which the tiles fetch
  std::optional<AmxUnit<Acc>> amx_;

  Coordinates extents_{};
  List<int64_t> halo_rows_;
  List<int64_t> windows_;  // if it unfolds: halo_rows_ then points into unfolded_
  List<int64_t> target_rows_;
  List<AxisMask> row_edges_;  // axes along which the row is the region's last
  List<Stack> stacks_;
  List<Strips> strips_;  // of each, on AMX

  int64_t block_index_ = -1;
  Block block_;
  Channels channels_;
  List<Panel> panels_;
  List<Band<Acc>> bands_;
  int64_t most_taps_ = 1;    // of a band
  bool tail_waits_ = false;  // for the end of a region
  List<Acc> biases_;         // of each band, for packed int8
};

}  // namespace

template <class Acc>
void correlate(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const SharedTiling<Acc> shared(call, tiling, kernels, pool);
  const Ledger ledger(call.epilogue.tail, pool);
  share_out(pool, tiling.items(call.problem.pass), [&](const Share& share) {
    Worker<Acc> worker(shared, ledger, share);
    share.for_each([&](int64_t item) { worker.run(item); });
  });
  ledger.close();
}

template <class Acc>
void pack_filter(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
                 const Pool& pool, Acc* memory) {
  const PackedFilter<Acc> packed(call, tiling, kernels, pool, memory);
}

template void pack_filter(const Call&, const Tiling&, const Kernels<float>&, const Pool&, float*);
template void pack_filter(const Call&, const Tiling&, const Kernels<double>&, const Pool&, double*);
template void pack_filter(const Call&, const Tiling&, const Kernels<int32_t>&, const Pool&,
                          int32_t*);
template void correlate(const Call&, const Tiling&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const Tiling&, const Kernels<double>&, const Pool&);
template void correlate(const Call&, const Tiling&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
