// Winograd's wgrad. The rows of each product are source channels, and its depth is tiles.
//
// A piece of the filter is a slice of a block. Its partial sums are added in a fixed order.
#include <cmath>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/splits.h"
#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/algorithms/winograd/upcoming.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

template <class Acc>
class GradientAtPoints {
 public:
  GradientAtPoints(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels,
                   int64_t group)
      : call_(call),
        plan_(plan),
        kernels_(kernels),
        group_(group),
        sources_(plan, plan.batch, plan.slice, sizeof(Acc)),
        targets_(plan, plan.batch, plan.block, sizeof(Acc)),
        sums_(plan, plan.slice, plan.block, sizeof(Acc)),
        pieces_(plan.slices() * plan.blocks()),
        piece_size_(plan.correlation.taps * sums_.point_pitch),
        targets_offset_(plan.slices() * sources_.part_pitch),
        batch_size_(targets_offset_ + plan.blocks() * targets_.part_pitch) {}

  // Each thread sums the whole filter over its splits.
  void split_tiles(const Pool& pool) const {
    const Scratch<Acc> partials(Use::kShared, plan_.splits * pieces_ * piece_size_);
    const auto partial = [&](int64_t split, int64_t piece) {
      return partials.data() + (split * pieces_ + piece) * piece_size_;
    };
    parallel_for(pool, plan_.splits, [&](int64_t begin, int64_t end) {
      for (int64_t split = begin; split < end; ++split) {
        sum_split(nth_share(split, plan_.splits, plan_.tiles()), partial(split, 0));
      }
    });
    add_up_splits(pool, partials.data(), plan_.splits, pieces_ * piece_size_, kernels_.add);
    parallel_for(pool, pieces_, [&](int64_t begin, int64_t end) {
      for (int64_t piece = begin; piece < end; ++piece) apply_epilogue(piece, partial(0, piece));
    });
  }

  // Each thread sums its pieces over the batch that all of them transformed.
  void share_tiles(const Pool& pool) const {
    const int64_t batches = plan_.batches();
    const Scratch<Acc> memory(Use::kShared,
                              batch_size_ + (batches > 1 ? pieces_ * piece_size_ : 0));
    for (int64_t batch = 0; batch < batches; ++batch) {
      const Range tiles = nth_piece(batch, plan_.batch, plan_.tiles());
      share_out(pool, tiles.size(), [&](const Share& share) {
        Readers readers(*this);
        share.for_each_range([&](Range rows) {
          readers.read({tiles.begin + rows.begin, tiles.begin + rows.end}, memory.data(),
                       rows.begin);
        });
      });
      share_out(pool, pieces_, [&](const Share& share) {
        const Scratch<Acc> sums(Use::kSums, sums_.part_pitch);
        const Folder folder(*this, sums.data());
        UpcomingPixels none(plan_);
        share.for_each([&](int64_t piece) {
          multiply(memory.data(), tiles.size(), piece, sums.data(), false, none);
          Acc* total =
              batches > 1 ? memory.data() + batch_size_ + piece * piece_size_ : folder.spare.data();
          folder.fold(0, total, batch > 0);
          if (batch + 1 == batches) apply_epilogue(piece, total);
        });
      });
    }
  }

 private:
  struct Readers {
    explicit Readers(const GradientAtPoints& gradient)
        : of(gradient),
          x(of.plan_, of.kernels_, Matrix::kSourceToPoints, source_of(of.call_, of.plan_),
            of.group_, of.sources_),
          dy(of.plan_, of.kernels_, Matrix::kTargetToPoints,
             {of.call_.b, of.call_.problem.type, of.call_.problem.outputs()}, of.group_,
             of.targets_) {}

    void read(Range tiles, Acc* batch, int64_t row) {
      x.read(tiles, batch + of.sources_.offset(0, 0, row));
      dy.read(tiles, batch + of.targets_offset_ + of.targets_.offset(0, 0, row));
    }

    void announce(Range tiles, UpcomingPixels& upcoming) const {
      upcoming.clear();
      upcoming.add(x, tiles);
      upcoming.add(dy, tiles);
      upcoming.spread_over(of.plan_.products());
    }

    const GradientAtPoints& of;
    TileReader<Acc> x;
    TileReader<Acc> dy;
  };

  // Takes sums at the points back to the taps, in the same layout.
  struct Folder {
    Folder(const GradientAtPoints& gradient, const Acc* sums)
        : of(gradient),
          transform(of.plan_, of.kernels_, Matrix::kPointsToFilter, of.sums_.point_pitch),
          rows(TileTransform<Acc>::rows_at(sums, of.plan_.points, of.sums_.point_pitch)),
          spare(Use::kPanels, of.piece_size_) {}

    void fold(int64_t part, Acc* total, bool resume) const {
      const int64_t start = of.sums_.offset(part, 0);
      const int64_t pitch = of.sums_.point_pitch;
      transform(rows.data(), {start, start + pitch}, resume ? spare.data() : total, pitch);
      if (resume) of.kernels_.add(spare.data(), total, of.piece_size_);
    }

    const GradientAtPoints& of;
    TileTransform<Acc> transform;
    List<const void*> rows;
    Scratch<Acc> spare;
  };

  // Batches are summed in rounds of about their count's root, which keeps float32 accurate.
  void sum_split(Range tiles, Acc* totals) const {
    const Scratch<Acc> memory(Use::kHalo, batch_size_);
    const Scratch<Acc> sums(Use::kSums, pieces_ * sums_.part_pitch);
    const Folder folder(*this, sums.data());
    Readers readers(*this);
    UpcomingPixels upcoming(plan_);
    const int64_t batches = ceil_div(tiles.size(), plan_.batch);
    const int64_t round = std::max<int64_t>(32, std::llround(std::sqrt(real(batches))));
    for (int64_t batch = 0; batch < batches; ++batch) {
      const Range share = nth_share(batch, batches, tiles.size());
      readers.read({tiles.begin + share.begin, tiles.begin + share.end}, memory.data(), 0);
      const int64_t next = tiles.begin + share.end;
      readers.announce({next, std::min(next + share.size(), tiles.end)}, upcoming);
      const bool ends_round = (batch + 1) % round == 0 || batch + 1 == batches;
      for (int64_t piece = 0; piece < pieces_; ++piece) {
        multiply(memory.data(), share.size(), piece, sums.data() + sums_.offset(piece, 0),
                 batch % round > 0, upcoming);
        if (ends_round) folder.fold(piece, totals + piece * piece_size_, batch >= round);
      }
    }
  }

  void multiply(const Acc* batch, int64_t tiles, int64_t piece, Acc* sums, bool resume,
                UpcomingPixels& upcoming) const {
    const GemmTile& gemm = plan_.gemm;
    const int64_t slice = piece / plan_.blocks();
    const int64_t block = piece % plan_.blocks();
    const int64_t columns = plan_.nth_block(block).size();
    const int64_t rows = plan_.nth_slice(slice).size();
    const int64_t depth = even_piece(tiles, Winograd::kMaxDepth);
    const int64_t panels = ceil_div(columns, gemm.panel());
    const GemmTile::Cut whole = gemm.cut(rows, gemm.panel());
    const GemmTile::Cut last = gemm.cut(rows, columns - (panels - 1) * gemm.panel());
    for (int64_t point = 0; point < plan_.points; ++point) {
      for (int64_t tile = 0; tile < tiles; tile += depth) {
        for (int64_t column = 0; column < columns; column += gemm.panel()) {
          (column + gemm.panel() < columns ? whole : last)
              .multiply(
                  kernels_,
                  {.a = batch + sources_.offset(slice, point, tile),
                   .a_pitch = 1,
                   .a_step = sources_.row_pitch,
                   .b = batch + targets_offset_ + targets_.offset(block, point, tile) + column,
                   .b_pitch = targets_.row_pitch,
                   .c = sums + sums_.offset(0, point) + column,
                   .c_pitch = sums_.row_pitch,
                   .depth = std::min(depth, tiles - tile),
                   .tiles = 0,
                   .resume = resume || tile > 0},
                  upcoming.take());
        }
      }
    }
  }

  void apply_epilogue(int64_t piece, const Acc* total) const {
    const Correlation& correlation = plan_.correlation;
    const Range sources = plan_.nth_slice(piece / plan_.blocks());
    const Range columns = plan_.nth_block(piece % plan_.blocks());
    List<int64_t> rows(sources.size());
    for (int64_t i = 0; i < sources.size(); ++i)
      rows[i] = (sources.begin + i) * correlation.source_pitch;
    for (int64_t tap = 0; tap < correlation.taps; ++tap) {
      kernels_.apply_epilogue({.epilogue = &call_.epilogue,
                               .sums = total + sums_.offset(0, tap),
                               .sums_pitch = sums_.row_pitch,
                               .per_channel = {},
                               .first = correlation.filter_offset(tap) +
                                        group_ * correlation.group_pitch + columns.begin,
                               .result_rows = rows.data(),
                               .rows = sources.size(),
                               .columns = columns.size()});
    }
  }

  const Call& call_;
  const Winograd& plan_;
  const Kernels<Acc>& kernels_;
  int64_t group_;
  Points sources_;
  Points targets_;
  Points sums_;
  int64_t pieces_;
  int64_t piece_size_;      // at the taps
  int64_t targets_offset_;  // a transformed batch holds the sources, then the targets
  int64_t batch_size_;
};

}  // namespace

template <class Acc>
void filter_gradient(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels,
                     const Pool& pool) {
  for (int64_t group = 0; group < plan.correlation.groups; ++group) {
    const GradientAtPoints<Acc> gradient(call, plan, kernels, group);
    plan.shares_tiles ? gradient.share_tiles(pool) : gradient.split_tiles(pool);
  }
}

template void filter_gradient(const Call&, const Winograd&, const Kernels<float>&, const Pool&);
template void filter_gradient(const Call&, const Winograd&, const Kernels<double>&, const Pool&);

}  // namespace jaxconv::cpu
