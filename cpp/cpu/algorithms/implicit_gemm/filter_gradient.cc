// wgrad. It is the correlation's tile with its two tables exchanged: the rows are (tap, source
// channel) pairs, and the loop runs over the positions of a region.
//
// One thread owns a (split, block, slice). Splits are added in the order of their numbers.
#include <algorithm>
#include <optional>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/amx/strips.h"
#include "cpu/algorithms/halo.h"
#include "cpu/algorithms/im2col/unfolded.h"
#include "cpu/algorithms/implicit_gemm/lookahead.h"
#include "cpu/algorithms/implicit_gemm/plan.h"
#include "cpu/algorithms/splits.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// Sums move up a level after this many regions, which keeps float32 accurate.
constexpr int64_t kRegionsPerRound = 128;

// A (block, slice). Its sums are laid out as [panel][tap][source channel][column].
struct FilterPiece {
  FilterPiece(const Tiling& tiling, int64_t index)
      : block(tiling.nth_block(index / tiling.slices())),
        sources(tiling.nth_slice(index % tiling.slices())),
        panels(tiling.panels_of(block)),
        rows(tiling.correlation.taps * sources.size()) {
    for (const Panel& panel : panels) size += rows * panel.vectors * tiling.lane_count;
  }

  Block block;
  Range sources;
  List<Panel> panels;
  int64_t rows;
  int64_t size = 0;
};

template <class Acc>
class Gradient {
 public:
  Gradient(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels)
      : call_(call),
        tiling_(tiling),
        correlation_(tiling.correlation),
        kernels_(kernels),
        halo_(correlation_.dims, tiling.region, tiling.pixel_pitch),
        pointwise_(pointwise_dims(correlation_.positions)) {
    // A transposed correlation dims dy past x, which puts x's channels in the lanes.
    const bool transposed = correlation_.dims.back().transposed;
    source_ = {transposed ? call.b : call.a, call.problem.type,
               correlation_.groups * correlation_.sources};
    target_ = {transposed ? call.a : call.b, call.problem.type,
               correlation_.groups * correlation_.targets};
    Operand& x = transposed ? target_ : source_;
    x = x.completed_by(call);
    for_each_point(correlation_.dims.each(&Dim::taps),
                   [&](const Coordinates& tap) { tap_offsets_.push_back(halo_.tap_offset(tap)); });
  }

  void sum(const FilterPiece& piece, Range regions, Acc* totals) const {
    Stage stage(*this, piece);
    if (regions.size() <= kRegionsPerRound) return sum_round(piece, stage, regions, totals);
    const AlignedArray<Acc> round(piece.size);
    std::fill_n(totals, piece.size, Acc{0});
    for (int64_t first = regions.begin; first < regions.end; first += kRegionsPerRound) {
      sum_round(piece, stage, {first, std::min(regions.end, first + kRegionsPerRound)},
                round.data());
      kernels_.add(round.data(), totals, piece.size);
    }
  }

  void apply_epilogue(const FilterPiece& piece, const Acc* totals) const {
    List<int64_t> filter_rows;
    filter_rows.reserve(piece.rows);
    for (int64_t tap = 0; tap < correlation_.taps; ++tap) {
      for (int64_t source = piece.sources.begin; source < piece.sources.end; ++source) {
        filter_rows.push_back(correlation_.filter_offset(tap) + source * correlation_.source_pitch);
      }
    }
    const bool adjacent = correlation_.target_pitch == 1;
    for (const Panel& panel : piece.panels) {
      const int64_t width = panel.vectors * tiling_.lane_count;
      for (int64_t column = 0; column < (adjacent ? 1 : panel.columns); ++column) {
        kernels_.apply_epilogue({.epilogue = &call_.epilogue,
                                 .sums = totals + column,
                                 .sums_pitch = width,
                                 .per_channel = {},
                                 .first = correlation_.column_offset(panel.column + column),
                                 .result_rows = filter_rows.data(),
                                 .rows = piece.rows,
                                 .columns = adjacent ? panel.columns : 1});
      }
      totals += piece.rows * width;
    }
  }

 private:
  // The copies of both operands for one region, and the tile's tables into them.
  class Stage {
   public:
    Stage(const Gradient& gradient, const FilterPiece& piece)
        : of_(gradient),
          tiling_(gradient.tiling_),
          sources_(tiling_.channels_of(piece.block, piece.sources)),
          halo_size_(round_up(of_.halo_.size(), tiling_.lane_count)),
          size_(halo_size_ + tiling_.panel_rows() * tiling_.panels_pitch),
          memory_(Use::kHalo, size_),
          second_(Use::kPanels, tiling_.lanes == Lanes::kPacked ? size_ : 0),
          unfolded_(Use::kUnfolded, tiling_.unfolds
                                        ? volume(tiling_.region) * tiling_.unfolded_pitch()
                                    : tiling_.on_amx ? tiling_.rows * tiling_.panel_rows()
                                                     : 0),
          rows_(tiling_.unfolds
                    ? multiples_of(1, piece.rows)
                    : reduction_offsets(tiling_, of_.tap_offsets_, piece.sources.size())) {
      const Panel& last = piece.panels.back();
      targets_.first = piece.panels.front().column;
      targets_.count = last.column - targets_.first + last.columns;
      targets_.padded = last.column - targets_.first + last.vectors * tiling_.lane_count;
      if (tiling_.unfolds)
        layout_.emplace(of_.tap_offsets_, tiling_.slice, tiling_.unfolded_pitch());
    }

    // With Lanes::kPacked, `partner` is null or a region of the same extents, which is summed at
    // once.
    void fill(const Region& region, const Region* partner) {
      if (region.extents != extents_) list_steps(region.extents);
      copy(region, memory_.data());
      if (partner) {
        copy(*partner, second_.data());
        of_.kernels_.push_terms(second_.data(), memory_.data(), size_);
      }
      if (layout_)
        of_.kernels_.im2col(layout_->windows(memory_.data(), windows_, unfolded_.data()));
    }

    // For a filter of one tap, whose products take no longer than fetching their pixels does.
    void look_ahead(const Region& next, int64_t steps) {
      const Dims& dims = of_.correlation_.dims;
      const auto add = [&](const Operand& operand, const Channels& channels, bool is_source) {
        const Coordinates sizes = is_source ? dims.each(&Dim::source) : dims.each(&Dim::target);
        const Coordinates strides =
            is_source ? dims.each(&Dim::source_step) : Coordinates{1, 1, 1, 1};
        Coordinates pitches = row_major_pitches(sizes, operand.channels);
        for (int i = 0; i < kAxes; ++i) pitches[i] *= strides[i];
        for_each_row(next.extents, [&](const Coordinates& at) {
          lookahead.add({operand.data, bytes_of(operand.type),
                         dot(next.origin, pitches) + dot(at, pitches) + channels.first,
                         channels.count, next.extents.back(), pitches.back()});
        });
      };
      lookahead.clear();
      add(of_.source_, sources_, true);
      add(of_.target_, targets_, false);
      lookahead.spread_over(steps);
    }

    Lookahead lookahead;

    const List<int64_t>& rows() const { return rows_; }

    Tile<Acc> tile_for(const Panel& panel) const {
      Tile<Acc> tile{};
      tile.a = layout_ ? unfolded_.data() : memory_.data() + panel.halo_offset;
      tile.steps = steps_.data();
      tile.depth = std::ssize(steps_);
      tile.b = memory_.data() + halo_size_ + (panel.column - targets_.first);
      tile.b_pitch = tiling_.panels_pitch;
      return tile;
    }

    // AMX needs the steps of a row side by side, so each strip is transposed, for all the panels.
    void multiply_on_amx(const FilterPiece& piece, Acc* totals, bool resume) const {
      const AmxUnit<Acc> amx(of_.kernels_);
      const int64_t depth = round_up(std::ssize(steps_), kAmxSide);
      Acc* const target = memory_.data() + halo_size_;
      std::fill(target + std::ssize(steps_) * tiling_.panels_pitch,
                target + depth * tiling_.panels_pitch, 0);
      const List<int64_t> steps = multiples_of(1, depth);
      const List<int64_t> offsets = multiples_of(depth, tiling_.rows);
      for (int64_t row = 0; row < piece.rows;) {
        const int64_t left_in_tap = piece.sources.size() - row % piece.sources.size();
        const Strips strips = first_strips(
            std::span(offsets).first(std::min<int64_t>(left_in_tap, tiling_.rows)), depth);
        for (int64_t n = 0; n < strips.count; ++n) {
          of_.kernels_.amx.transpose_strip(memory_.data() + rows_[row + n * kAmxSide],
                                           steps_.data(), std::ssize(steps_),
                                           unfolded_.data() + strips.starts[n]);
        }
        Acc* sums = totals;
        for (const Panel& panel : piece.panels) {
          const int64_t width = panel.vectors * tiling_.lane_count;
          Tile<Acc> tile = tile_for(panel);
          tile.a = unfolded_.data();
          tile.steps = steps.data();
          tile.depth = depth;
          tile.sums = sums + row * width;
          tile.resume = resume;
          amx.multiply(tile, strips, panel.vectors);
          sums += piece.rows * width;
        }
        row += strips.rows;
      }
    }

   private:
    void list_steps(const Coordinates& extents) {
      extents_ = extents;
      steps_.clear();
      for_each_point(
          extents, [&](const Coordinates& at) { steps_.push_back(of_.halo_.position_offset(at)); });
      if (layout_)
        windows_ = std::exchange(steps_, multiples_of(tiling_.unfolded_pitch(), volume(extents)));
    }

    void copy(const Region& region, Acc* memory) const {
      of_.halo_.fill(of_.kernels_, of_.source_, region, sources_, memory);
      Halo(of_.pointwise_, region.extents, tiling_.panels_pitch)
          .fill(of_.kernels_, of_.target_, region, targets_, memory + halo_size_);
    }

    const Gradient& of_;
    const Tiling& tiling_;
    Channels sources_;
    Channels targets_;
    int64_t halo_size_;
    int64_t size_;
    Scratch<Acc> memory_;  // the halo, then the panels of the target
    Scratch<Acc> second_;
    Scratch<Acc> unfolded_;  // or on AMX, the strips of one tile
    std::optional<UnfoldedLayout> layout_;
    List<int64_t> rows_;
    Coordinates extents_{};
    List<int64_t> steps_;
    List<int64_t> windows_;
  };

  void sum_round(const FilterPiece& piece, Stage& stage, Range indices, Acc* totals) const {
    List<Region> regions;
    for (int64_t i = indices.begin; i < indices.end; ++i) regions.push_back(tiling_.nth_region(i));
    const bool pairs = tiling_.lanes == Lanes::kPacked;
    if (pairs)
      std::ranges::sort(regions, {}, [](const Region& region) {
        return std::pair(region.extents, region.origin);
      });

    for (size_t i = 0, next = 0; i < regions.size(); i = next) {
      const bool paired =
          pairs && i + 1 < regions.size() && regions[i].extents == regions[i + 1].extents;
      next = i + (paired ? 2 : 1);
      stage.fill(regions[i], paired ? &regions[i + 1] : nullptr);
      if (tiling_.on_amx) {
        stage.multiply_on_amx(piece, totals, i > 0);
        continue;
      }
      if (tiling_.prefetches && next < regions.size()) {
        const int64_t tiles = std::ssize(piece.panels) * ceil_div(piece.rows, tiling_.rows);
        stage.look_ahead(regions[next], tiles * volume(regions[i].extents));
      }
      Acc* sums = totals;
      for (const Panel& panel : piece.panels) {
        Tile<Acc> tile = stage.tile_for(panel);
        tile.sums = sums;
        tile.resume = i > 0;
        multiply_panel(tile, stage, panel.vectors);
        sums = tile.sums;
      }
    }
  }

  // The panel stays in L1 while the halo and the sums stream past from L2. Advances tile.sums.
  void multiply_panel(Tile<Acc>& tile, Stage& stage, int vectors) const {
    const List<int64_t>& rows = stage.rows();
    const auto& kernels = kernels_.multiply[static_cast<int>(tiling_.lanes)][vectors];
    const auto count = static_cast<int64_t>(rows.size());
    for (int64_t row = 0; row < count;) {
      // The last two tiles share their rows evenly: a low one cannot hide the latency of its sums.
      const int64_t left = count - row;
      const int64_t height =
          left <= tiling_.rows ? left : std::min<int64_t>(tiling_.rows, ceil_div(left, 2));
      tile.rows = &rows[row];
      tile.tiles = std::max<int64_t>(left / tiling_.rows - (left % tiling_.rows > 0), 1);
      tile.ahead = stage.lookahead.take(tile.depth, tile.tiles);
      kernels[height](tile);
      tile.sums += tile.tiles * height * vectors * tiling_.lane_count;
      row += tile.tiles * height;
    }
  }

  const Call& call_;
  const Tiling& tiling_;
  const Correlation& correlation_;
  const Kernels<Acc>& kernels_;
  Halo halo_;
  Dims pointwise_;
  Operand source_{};
  Operand target_{};
  List<int64_t> tap_offsets_;
};

}  // namespace

template <class Acc>
void filter_gradient(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
                     const Pool& pool) {
  const Gradient<Acc> gradient(call, tiling, kernels);
  const int64_t pieces = tiling.blocks() * tiling.slices();
  const int64_t piece_size = tiling.block_sums(tiling.correlation.taps * tiling.slice);
  const int64_t regions = tiling.regions();
  const int64_t splits = tiling.splits;

  if (splits == 1) {
    return parallel_for(pool, pieces, [&](int64_t begin, int64_t end) {
      const Scratch<Acc> totals(Use::kSums, piece_size);
      for (int64_t index = begin; index < end; ++index) {
        const FilterPiece piece(tiling, index);
        gradient.sum(piece, {0, regions}, totals.data());
        gradient.apply_epilogue(piece, totals.data());
      }
    });
  }

  const Scratch<Acc> partials(Use::kShared, splits * pieces * piece_size);
  const auto partial = [&](int64_t split, int64_t piece) {
    return partials.data() + (split * pieces + piece) * piece_size;
  };
  parallel_for(pool, splits * pieces, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t split = item / pieces;
      gradient.sum(FilterPiece(tiling, item % pieces), nth_share(split, splits, regions),
                   partial(split, item % pieces));
    }
  });
  add_up_splits(pool, partials.data(), splits, pieces * piece_size, kernels.add);
  parallel_for(pool, pieces, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      gradient.apply_epilogue(FilterPiece(tiling, index), partial(0, index));
    }
  });
}

template void filter_gradient(const Call&, const Tiling&, const Kernels<float>&, const Pool&);
template void filter_gradient(const Call&, const Tiling&, const Kernels<double>&, const Pool&);
template void filter_gradient(const Call&, const Tiling&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
