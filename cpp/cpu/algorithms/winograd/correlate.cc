// Winograd's fprop and dgrad. The rows of each product are tiles, and its depth is a slice.
#include <bit>
#include <optional>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/channel_table.h"
#include "cpu/algorithms/program/runner.h"
#include "cpu/algorithms/staged_filter.h"
#include "cpu/algorithms/winograd/exactness.h"
#include "cpu/algorithms/winograd/plain_sums.h"
#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/algorithms/winograd/upcoming.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// What the threads share while they work on one group.
template <class Acc>
struct SharedGroup {
  const Call& call;
  const Winograd& plan;
  const TileWindows& windows;
  const Kernels<Acc>& kernels;
  const ChannelTable<Acc>& table;
  const Ledger& ledger;
  int64_t group;
  Points sources{plan, plan.batch, plan.slice, sizeof(Acc)};
  Points sums{plan, plan.batch, plan.block, sizeof(Acc)};
  // A piece of the filter is a slice of a block. At each point it holds [panel][source][column].
  Points filter{plan, plan.slice, plan.block, sizeof(Acc)};
  Weighting<Acc> weighting{plan, filter};

  TileReader<Acc> source_reader() const {
    return {plan, kernels, Matrix::kSourceToPoints, source_of(call, plan), group, sources};
  }
};

// A batch of transformed tiles, with what the inspection of each has found.
template <class Acc>
class Batch {
 public:
  Batch(const SharedGroup<Acc>& shared, Use use)
      : exceptions(shared.plan.batch),
        points_size_(shared.plan.slices() * shared.sources.part_pitch),
        sizes_per_tile_(shared.plan.sizes_per_tile()),
        memory_(use, points_size_ + shared.plan.batch * sizes_per_tile_) {}

  Acc* points() const { return memory_.data(); }
  Acc* sizes(int64_t row) const { return points() + points_size_ + row * sizes_per_tile_; }

  Range tiles;
  List<Exceptions> exceptions;

 private:
  int64_t points_size_;
  int64_t sizes_per_tile_;
  Scratch<Acc> memory_;
};

// Transforms tiles of the source, and notes their exceptions. For one thread.
template <class Acc>
class SourceReader {
 public:
  explicit SourceReader(const SharedGroup<Acc>& shared)
      : shared_(shared),
        reader_(shared.source_reader()),
        inspector_(shared.plan, shared.windows, shared.kernels, shared.call.problem.type) {}

  void read(Batch<Acc>& batch, Range rows) {
    const int64_t first = batch.tiles.begin;
    Acc* const points = batch.points() + shared_.sources.offset(0, 0, rows.begin);
    const auto inspect = [&](int64_t tile, const void* const* pixels) {
      batch.exceptions[tile - first] = inspector_.inspect(tile, pixels, batch.sizes(tile - first));
    };
    reader_.read({first + rows.begin, first + rows.end}, points, inspect);
  }

  // For the products of the batch before those tiles.
  void announce(Range tiles, UpcomingPixels& upcoming) const {
    const Winograd& plan = shared_.plan;
    // The products of a large prepared filter have its weights to fetch.
    constexpr int64_t kCachedFilterBytes = 512 << 10;
    const int64_t filter_bytes = plan.filter_size(sizeof(Acc)) * int64_t{sizeof(Acc)};
    if (shared_.call.prepared && filter_bytes > kCachedFilterBytes) return;
    upcoming.clear();
    upcoming.add(reader_, tiles);
    upcoming.spread_over(plan.products());
  }

 private:
  const SharedGroup<Acc>& shared_;
  TileReader<Acc> reader_;
  TileInspector<Acc> inspector_;
};

template <class Acc>
class FilterReader {
 public:
  explicit FilterReader(const SharedGroup<Acc>& shared)
      : shared_(shared),
        plan_(shared.plan),
        transform_(plan_, shared.kernels, Matrix::kFilterToPoints, kSources * plan_.gemm.panel()),
        tap_pitch_(spread(kSources * plan_.gemm.panel(), sizeof(Acc))),
        staged_(plan_.correlation.taps * tap_pitch_),
        rows_(TileTransform<Acc>::rows_at(staged_.data(), plan_.correlation.taps, tap_pitch_)),
        inspector_(plan_, shared.filter, shared.kernels),
        taps_last_(shared.call, plan_.correlation, shared.kernels) {}

  void read(int64_t block, int64_t slice, Acc* piece) {
    const GemmTile& gemm = plan_.gemm;
    const Range columns = plan_.nth_block(block);
    const Range sources = plan_.nth_slice(slice);
    inspector_.start();
    for (int64_t source = sources.begin; source < sources.end; source += kSources) {
      const Range some{source, std::min(source + kSources, sources.end)};
      for (int64_t column = 0; column < columns.size(); column += gemm.panel()) {
        const Range panel{columns.begin + column,
                          std::min(columns.begin + column + gemm.panel(), columns.end)};
        const int64_t width = round_up(panel.size(), gemm.lanes);
        stage(some, panel, width);
        inspector_.add(staged_.data(), tap_pitch_,
                       {some.begin - sources.begin, some.end - sources.begin},
                       {column, column + width});
        transform_(rows_.data(), {0, some.size() * width},
                   piece + column * sources.size() + (source - sources.begin) * width,
                   shared_.filter.point_pitch);
      }
    }
    inspector_.finish(sources.size(), columns.size(), piece);
  }

 private:
  static constexpr int64_t kSources =
      StagedFilter<Acc>::kSources;  // at a time: a cache line of each of dgrad's rows

  void stage(Range sources, Range panel, int64_t width) {
    const Call& call = shared_.call;
    if (call.problem.taps_last) taps_last_.stage(sources, panel, width);
    for (int64_t tap = 0; tap < plan_.correlation.taps; ++tap) {
      Acc* const target = staged_.data() + tap * tap_pitch_;
      if (call.problem.taps_last) {
        taps_last_.copy_tap(tap, target);
      } else {
        shared_.kernels.copy(filter_copy(call, plan_, shared_.group, tap, sources, panel, target));
      }
    }
  }

  const SharedGroup<Acc>& shared_;
  const Winograd& plan_;
  TileTransform<Acc> transform_;
  int64_t tap_pitch_;
  AlignedArray<Acc> staged_;
  List<const void*> rows_;
  FilterInspector<Acc> inspector_;
  StagedFilter<Acc> taps_last_;
};

// Sums a block over a batch of tiles, and stores it. For one thread.
template <class Acc>
class BlockSums {
 public:
  BlockSums(const SharedGroup<Acc>& shared, const Share& share)
      : upcoming(shared.plan),
        shared_(shared),
        plan_(shared.plan),
        finder_(plan_, false),
        transform_(plan_, shared.kernels, Matrix::kPointsToTarget, plan_.block),
        sums_(Use::kSums, shared.sums.part_pitch),
        rows_(TileTransform<Acc>::rows_at(sums_.data(), plan_.points, shared.sums.point_pitch)),
        outputs_(finder_.points() * plan_.block),
        offsets_(finder_.offsets()),
        tail_(shared.ledger, share),
        inspector_(plan_, shared.windows, shared.kernels, shared.call.problem.type) {
    for (int64_t& each : offsets_) each *= shared.call.problem.result_channels();
  }

  // find_piece(slice) gives that slice of the block's filter.
  void run(const Batch<Acc>& batch, int64_t block, const auto& find_piece) {
    rough_.resize(batch.tiles.size());
    for (size_t row = 0; row < rough_.size(); ++row) rough_[row] = batch.exceptions[row].rough;
    for (int64_t slice = 0; slice < plan_.slices(); ++slice) {
      const Acc* const piece = find_piece(slice);
      if (find_rough(batch, slice, piece)) add(batch, block, slice, piece);
    }
    store(batch, block);
  }

  UpcomingPixels upcoming;

 private:
  static constexpr int64_t kAheadBytes = 16 << 10;  // in a prepared filter, which is read in order
  static constexpr int64_t kStripeValues = 512;     // of one line

  // Returns whether any output is left for Winograd's sums.
  bool find_rough(const Batch<Acc>& batch, int64_t slice, const Acc* piece) {
    const Weighting<Acc>& weighting = shared_.weighting;
    const Range sources = plan_.nth_slice(slice);
    OutputMask left = 0;
    for (int64_t row = 0; row < batch.tiles.size(); ++row) {
      const int64_t tile = batch.tiles.begin + row;
      if (weighting.suits(piece) == 0) {  // blank outputs too, since a weight may be NaN
        rough_[row] = finder_.mask_of(tile);
        continue;
      }
      const auto find_pixels = [&] {
        if (!reader_) reader_.emplace(shared_.source_reader());
        return reader_->pixels_of(tile);
      };
      const OutputMask regular = batch.exceptions[row].regular & ~rough_[row];
      const OutputMask rough =
          inspector_.weigh(regular, batch.sizes(row), sources, weighting.in_errors(piece),
                           weighting.in_windows(piece), find_pixels);
      if (rough != 0) rough_[row] |= rough & finder_.mask_of(tile);
      left |= (regular & ~rough) | batch.exceptions[row].lost;
    }
    return left != 0;
  }

  void add(const Batch<Acc>& batch, int64_t block, int64_t slice, const Acc* piece) {
    const Acc* const sources = batch.points();
    const int64_t tiles = batch.tiles.size();
    const GemmTile& gemm = plan_.gemm;
    const int64_t columns = plan_.nth_block(block).size();
    const int64_t depth = plan_.nth_slice(slice).size();
    const int64_t panels = ceil_div(columns, gemm.panel());
    const GemmTile::Cut whole = gemm.cut(tiles, gemm.panel());
    const GemmTile::Cut last = gemm.cut(tiles, columns - (panels - 1) * gemm.panel());
    for (int64_t point = 0; point < std::ssize(rows_); ++point) {
      for (int64_t column = 0; column < columns; column += gemm.panel()) {
        const GemmTile::Cut& cut = column + gemm.panel() < columns ? whole : last;
        const Acc* b = piece + shared_.filter.offset(0, point) + column * depth;
        const Ahead weights{reinterpret_cast<const char*>(b) + kAheadBytes,
                            depth * cut.width * gemm.lanes * int64_t{sizeof(Acc)}};
        const Ahead ahead = shared_.call.prepared && upcoming.is_done() ? weights : upcoming.take();
        cut.multiply(shared_.kernels,
                     {.a = sources + shared_.sources.offset(slice, point),
                      .a_pitch = shared_.sources.row_pitch,
                      .a_step = 1,
                      .b = b,
                      .b_pitch = cut.width * gemm.lanes,
                      .c = sums_.data() + shared_.sums.offset(0, point) + column,
                      .c_pitch = shared_.sums.row_pitch,
                      .depth = depth,
                      .tiles = 0,
                      .resume = slice > 0},
                     ahead);
      }
    }
  }

  void store(const Batch<Acc>& batch, int64_t block) {
    const Range tiles = batch.tiles;
    const Epilogue& epilogue = shared_.call.epilogue;
    const Range columns = plan_.nth_block(block);
    const int64_t channels = shared_.call.problem.result_channels();
    const int64_t first = shared_.group * plan_.correlation.targets + columns.begin;
    const int64_t width = plan_.axis(kAxes - 1).targets();

    // A tail is faster on long runs, so it waits for a stripe of whole tiles that are side by side.
    const bool joins = columns.size() == channels && finder_.pixel_step() == 1;
    Range stripe;  // the pixels of its first line
    summed_ = 0;

    tail_.start(tiles.begin, {first, first + columns.size()});
    for (int64_t row = 0; row < tiles.size(); ++row) {
      const int64_t start = shared_.sums.offset(0, 0, row);
      transform_(rows_.data(), {start, start + columns.size()}, outputs_.data(), plan_.block);
      for_each_output(batch.exceptions[row].blank,
                      [&](Acc* sums) { std::fill_n(sums, columns.size(), Acc{0}); });
      if (rough_[row] != 0) sum_plainly(tiles, row, block);
      const auto finish = [&](int64_t point, int64_t pixel, int64_t count) {
        shared_.kernels.apply_epilogue({.epilogue = &epilogue,
                                        .sums = outputs_.data() + point * plan_.block,
                                        .sums_pitch = plan_.block,
                                        .per_channel = shared_.table.from(first),
                                        .first = pixel * channels + first,
                                        .result_rows = offsets_.data(),
                                        .rows = count,
                                        .columns = columns.size()});
      };
      if (const int64_t pixel = finder_.whole(tiles.begin + row); pixel >= 0) {
        finish(0, pixel, std::ssize(offsets_));
        const bool is_new_row = pixel % plan_.correlation.dims.back().target() == 0;
        if (!joins || pixel != stripe.end || is_new_row ||
            stripe.size() * channels >= kStripeValues) {
          hand_to_tail(std::exchange(stripe, {pixel, pixel}), joins);
        }
        stripe.end += width;
      } else {
        finder_.for_each_line(tiles.begin + row,
                              [&](int64_t point, int64_t first_pixel, int64_t count) {
                                finish(point, first_pixel, count);
                                tail_.add(first_pixel * channels, std::span(offsets_).first(count));
                              });
      }
    }
    hand_to_tail(stripe, joins);
    tail_.finish();
  }

  void hand_to_tail(Range stripe, bool is_joined) {
    if (!shared_.call.epilogue.tail || stripe.size() == 0) return;
    const int64_t first = stripe.begin * shared_.call.problem.result_channels();
    const int64_t width = plan_.axis(kAxes - 1).targets();
    for (int64_t line = 0; line < std::ssize(offsets_); line += width) {
      is_joined ? tail_.add_row(first + offsets_[line], stripe.size())
                : tail_.add(first, std::span(offsets_).subspan(line, width));
    }
  }

  void for_each_output(OutputMask mask, const auto& visit) const {
    for (; mask != 0; mask &= mask - 1)
      visit(outputs_.data() + std::countr_zero(mask) * plan_.block);
  }

  void sum_plainly(Range tiles, int64_t row, int64_t block) {
    if (!plain_)
      plain_.emplace(shared_.call, plan_, shared_.windows, shared_.kernels, shared_.group);
    PlainSums<Acc>& plain = *plain_;
    if (row >= summed_) {
      summed_ = row + plain.sum(tiles.begin + row, std::span(rough_).subspan(row), block);
    }
    const int64_t columns = plan_.nth_block(block).size();
    for_each_output(rough_[row], [&](Acc* sums) { std::copy_n(plain.next(), columns, sums); });
  }

  const SharedGroup<Acc>& shared_;
  const Winograd& plan_;
  TileFinder finder_;
  TileTransform<Acc> transform_;
  Scratch<Acc> sums_;
  List<const void*> rows_;
  AlignedArray<Acc> outputs_;  // of one tile
  List<int64_t> offsets_;      // in the result, of a whole tile's outputs
  Runner tail_;
  TileInspector<Acc> inspector_;
  std::optional<TileReader<Acc>> reader_;  // for the tiles that need a second look
  List<OutputMask> rough_;                 // of each tile
  std::optional<PlainSums<Acc>> plain_;
  int64_t summed_ = 0;  // the tiles that `plain_` has covered
};

// Has the threads prepare something together and then work with it, unless the plan duplicates it.
template <class Acc>
void prepare_then_work(const SharedGroup<Acc>& shared, const Pool& pool, const auto& prepare,
                       const auto& work) {
  const int64_t items = shared.plan.items(shared.call.problem.pass);
  if (shared.plan.duplicates) {
    return share_out(pool, items, [&](const Share& share) { work(prepare(Pool{}), share); });
  }
  const auto prepared = prepare(pool);
  share_out(pool, items, [&](const Share& share) { work(prepared, share); });
}

// One group's whole filter, as Winograd::filter_size has it.
template <class Acc>
class FilterPoints {
 public:
  // It transforms `into` that memory, if that is given, and not at all if the call is prepared.
  FilterPoints(const SharedGroup<Acc>& shared, const Pool& pool, Acc* into = nullptr)
      : slices_(shared.plan.slices()),
        pitch_(shared.plan.piece_size(sizeof(Acc))),
        data_(static_cast<const Acc*>(shared.call.prepared)) {
    const int64_t size = shared.plan.filter_size(sizeof(Acc));
    if (data_) {
      data_ += shared.group * size;
      return;
    }
    if (!into) into = memory_.emplace(Use::kShared, size).data();
    data_ = into;
    share_out(pool, shared.plan.blocks() * slices_, [&](const Share& share) {
      FilterReader<Acc> reader(shared);
      share.for_each([&](int64_t i) { reader.read(i / slices_, i % slices_, into + i * pitch_); });
    });
  }

  // A function from a slice to its piece.
  auto pieces_of(int64_t block) const {
    return [=, this](int64_t slice) { return data_ + (block * slices_ + slice) * pitch_; };
  }

 private:
  int64_t slices_;
  int64_t pitch_;
  std::optional<Scratch<Acc>> memory_;
  const Acc* data_;
};

template <class Acc>
void share_filter(const SharedGroup<Acc>& shared, const Pool& pool) {
  const Winograd& plan = shared.plan;
  const auto prepare = [&](const Pool& threads) { return FilterPoints<Acc>(shared, threads); };
  prepare_then_work(
      shared, pool, prepare, [&](const FilterPoints<Acc>& filter, const Share& share) {
        Batch<Acc> batch(shared, Use::kHalo);
        BlockSums<Acc> sums(shared, share);
        SourceReader<Acc> reader(shared);
        share.for_each([&](int64_t item) {
          const Range tiles = plan.nth_batch(item / plan.blocks());
          const int64_t block = item % plan.blocks();
          if (std::exchange(batch.tiles, tiles) != tiles) {
            reader.read(batch, {0, tiles.size()});
            const Range next{tiles.end, std::min(tiles.end + plan.batch, plan.tiles())};
            reader.announce(next, sums.upcoming);
          }
          sums.run(batch, block, filter.pieces_of(block));
        });
      });
}

// A batch that the threads transform together.
template <class Acc>
struct SharedBatch : Batch<Acc> {
  SharedBatch(const SharedGroup<Acc>& shared, const Pool& pool, Range own)
      : Batch<Acc>(shared, Use::kShared) {
    this->tiles = own;
    share_out(pool, own.size(), [&](const Share& share) {
      SourceReader<Acc> reader(shared);
      share.for_each_range([&](Range rows) { reader.read(*this, rows); });
    });
  }
};

template <class Acc>
void share_tiles(const SharedGroup<Acc>& shared, const Pool& pool) {
  const Winograd& plan = shared.plan;
  for (int64_t batch = 0; batch < plan.batches(); ++batch) {
    const Range tiles = plan.nth_batch(batch);
    const auto prepare = [&](const Pool& threads) {
      return SharedBatch<Acc>(shared, threads, tiles);
    };
    prepare_then_work(shared, pool, prepare, [&](const Batch<Acc>& sources, const Share& share) {
      BlockSums<Acc> sums(shared, share);
      if (shared.call.prepared) {
        const FilterPoints<Acc> filter(shared, Pool{});
        return share.for_each(
            [&](int64_t block) { sums.run(sources, block, filter.pieces_of(block)); });
      }
      const Scratch<Acc> piece(Use::kPanels, plan.piece_size(sizeof(Acc)));
      FilterReader<Acc> reader(shared);
      share.for_each([&](int64_t block) {
        sums.run(sources, block, [&](int64_t slice) {
          reader.read(block, slice, piece.data());
          return piece.data();
        });
      });
    });
  }
}

}  // namespace

template <class Acc>
void correlate(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const ChannelTable<Acc> table(call, {.channels = plan.correlation.targets});
  const TileWindows windows(plan);
  const Ledger ledger(call.epilogue.tail, pool);
  for (int64_t group = 0; group < plan.correlation.groups; ++group) {
    const SharedGroup<Acc> shared{call, plan, windows, kernels, table, ledger, group};
    plan.shares_tiles ? share_tiles(shared, pool) : share_filter(shared, pool);
  }
  ledger.close();
}

template <class Acc>
void transform_filter(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels,
                      const Pool& pool, Acc* memory) {
  const ChannelTable<Acc> table(call);
  const TileWindows windows(plan);
  const Ledger ledger(nullptr, pool);
  for (int64_t group = 0; group < plan.correlation.groups; ++group) {
    const SharedGroup<Acc> shared{call, plan, windows, kernels, table, ledger, group};
    const FilterPoints<Acc> filter(shared, pool, memory + group * plan.filter_size(sizeof(Acc)));
  }
}

template void transform_filter(const Call&, const Winograd&, const Kernels<float>&, const Pool&,
                               float*);
template void transform_filter(const Call&, const Winograd&, const Kernels<double>&, const Pool&,
                               double*);
template void correlate(const Call&, const Winograd&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const Winograd&, const Kernels<double>&, const Pool&);

}  // namespace jaxconv::cpu
