// wgrad. It is the correlation's tile with its two tables exchanged: the rows are (tap, source
// channel) pairs, and the loop runs over the positions of a box.
//
// One thread owns a (split, block, chunk). Splits are added in the order of their numbers.
#include <vector>

#include "cpu/algorithms.h"
#include "cpu/patch.h"
#include "cpu/scratch.h"

namespace jaxconv::cpu {
namespace {

// Sums move up a level after this many boxes, which keeps float32 accurate.
constexpr int64_t kBoxesPerRound = 256;

// A (block, chunk). Its sums are laid out as [strip][tap][source channel][column].
struct Piece {
  Piece(const Tiling& tiling, int64_t index)
      : block(tiling.nth_block(index / tiling.chunks())),
        sources(tiling.nth_chunk(index % tiling.chunks())),
        strips(tiling.strips_of(block)),
        rows(tiling.correlation.taps * sources.size()) {
    for (const Strip& strip : strips) size += rows * strip.vectors * tiling.lane_count;
  }

  Block block;
  Range sources;
  std::vector<Strip> strips;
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
        patch_(correlation_.slides, tiling.box, tiling.pixel_pitch) {
    // A transposed correlation slides dy past x, which puts x's channels in the lanes.
    const bool transposed = correlation_.slides.back().transposed;
    source_ = {transposed ? call.b : call.a, call.problem.type,
               correlation_.groups * correlation_.sources};
    target_ = {transposed ? call.a : call.b, call.problem.type,
               correlation_.groups * correlation_.targets};
    for (int i = 0; i < kAxes; ++i) {
      pointwise_[i] = {{.input = correlation_.positions[i], .output = correlation_.positions[i]}};
    }
    for_each_point(correlation_.slides.each(&Slide::taps),
                   [&](const Coordinates& tap) { tap_offsets_.push_back(patch_.tap_offset(tap)); });
  }

  void sum(const Piece& piece, Range boxes, Acc* totals) const {
    const Scratch<Acc> patch(Use::kPatch, patch_.size());
    const Scratch<Acc> strips(Use::kStrips, volume(tiling_.box) * tiling_.strips_pitch);
    const bool one_round = boxes.size() <= kBoxesPerRound;
    std::vector<Acc> round(one_round ? 0 : piece.size);
    if (!one_round) std::fill_n(totals, piece.size, Acc{0});

    const std::vector<int64_t> rows =
        reduction_offsets(tiling_, tap_offsets_, piece.sources.size());
    const Channels sources = tiling_.channels_of(piece.block, piece.sources);
    const Strip& last = piece.strips.back();
    const int64_t first_column = piece.strips.front().column;
    const int64_t lead = last.column - first_column;
    const Channels targets{
        first_column, lead + last.columns, lead + last.vectors * tiling_.lane_count, {}};

    std::vector<int64_t> steps;
    Coordinates extents{};
    for (int64_t index = 0; index < boxes.size(); ++index) {
      const Box box = tiling_.nth_box(boxes.begin + index);
      if (box.extents != extents) {
        extents = box.extents;
        steps.clear();
        for_each_point(extents,
                       [&](const Coordinates& at) { steps.push_back(patch_.position_offset(at)); });
      }
      patch_.fill(kernels_, source_, box, sources, patch.data());
      Patch(pointwise_, extents, tiling_.strips_pitch)
          .fill(kernels_, target_, box, targets, strips.data());

      Tile<Acc> tile{};
      tile.steps = steps.data();
      tile.depth = volume(extents);
      tile.b_pitch = tiling_.strips_pitch;
      tile.sums = one_round ? totals : round.data();
      tile.resume = index % kBoxesPerRound > 0;
      for (const Strip& strip : piece.strips) {
        tile.a = patch.data() + strip.patch_offset;
        tile.b = strips.data() + (strip.column - first_column);
        multiply_strip(tile, rows, strip.vectors);
      }
      if (!one_round && ((index + 1) % kBoxesPerRound == 0 || index + 1 == boxes.size())) {
        kernels_.add(round.data(), totals, piece.size);
      }
    }
  }

  void finish(const Piece& piece, const Acc* totals) const {
    std::vector<int64_t> filter_rows;
    filter_rows.reserve(piece.rows);
    for (int64_t tap = 0; tap < correlation_.taps; ++tap) {
      for (int64_t source = piece.sources.begin; source < piece.sources.end; ++source) {
        filter_rows.push_back(correlation_.filter_offset(tap) + source * correlation_.source_pitch);
      }
    }
    const bool adjacent = correlation_.target_pitch == 1;
    for (const Strip& strip : piece.strips) {
      const int64_t width = strip.vectors * tiling_.lane_count;
      for (int64_t column = 0; column < (adjacent ? 1 : strip.columns); ++column) {
        kernels_.finish({.epilogue = &call_.epilogue,
                         .sums = totals + column,
                         .sums_pitch = width,
                         .bias = nullptr,
                         .first = correlation_.column_offset(strip.column + column),
                         .result_rows = filter_rows.data(),
                         .rows = piece.rows,
                         .columns = adjacent ? strip.columns : 1});
      }
      totals += piece.rows * width;
    }
  }

 private:
  // The strip stays in L1 while the patch and the sums stream past from L2. Advances tile.sums.
  void multiply_strip(Tile<Acc>& tile, const std::vector<int64_t>& rows, int vectors) const {
    const auto& kernels = kernels_.multiply[static_cast<int>(tiling_.lanes)][vectors];
    const auto count = static_cast<int64_t>(rows.size());
    for (int64_t row = 0; row < count;) {
      // The last two tiles share their rows evenly: a low one cannot hide the latency of its sums.
      const int64_t left = count - row;
      const int64_t height =
          left <= tiling_.rows ? left : std::min<int64_t>(tiling_.rows, ceil_div(left, 2));
      tile.rows = &rows[row];
      kernels[height](tile);
      tile.sums += height * vectors * tiling_.lane_count;
      row += height;
    }
  }

  const Call& call_;
  const Tiling& tiling_;
  const Correlation& correlation_;
  const Kernels<Acc>& kernels_;
  Patch patch_;
  Slides pointwise_;
  Operand source_{};
  Operand target_{};
  std::vector<int64_t> tap_offsets_;
};

}  // namespace

template <class Acc>
void filter_gradient(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
                     const Pool& pool) {
  const Gradient<Acc> gradient(call, tiling, kernels);
  const int64_t pieces = tiling.blocks() * tiling.chunks();
  const int64_t piece_size = tiling.block_sums(tiling.correlation.taps * tiling.chunk);
  const int64_t boxes = tiling.boxes();
  const int64_t splits = tiling.splits;

  if (splits == 1) {
    return parallel_for(pool, pieces, [&](int64_t begin, int64_t end) {
      const Scratch<Acc> totals(Use::kSums, piece_size);
      for (int64_t index = begin; index < end; ++index) {
        const Piece piece(tiling, index);
        gradient.sum(piece, {0, boxes}, totals.data());
        gradient.finish(piece, totals.data());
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
      const Range share{boxes * split / splits, boxes * (split + 1) / splits};
      gradient.sum(Piece(tiling, item % pieces), share, partial(split, item % pieces));
    }
  });
  parallel_for(pool, pieces, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Piece piece(tiling, index);
      for (int64_t split = 1; split < splits; ++split) {
        kernels.add(partial(split, index), partial(0, index), piece.size);
      }
      gradient.finish(piece, partial(0, index));
    }
  });
}

template void filter_gradient(const Call&, const Tiling&, const Kernels<float>&, const Pool&);
template void filter_gradient(const Call&, const Tiling&, const Kernels<double>&, const Pool&);
template void filter_gradient(const Call&, const Tiling&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
