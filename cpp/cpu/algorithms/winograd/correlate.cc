// Winograd's fprop and dgrad. The rows of each product are tiles, and its depth is a slice.
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/channel_table.h"
#include "cpu/algorithms/program/runner.h"
#include "cpu/algorithms/staged_filter.h"
#include "cpu/algorithms/winograd/exactness.h"
#include "cpu/algorithms/winograd/plain_sums.h"
#include "cpu/algorithms/winograd/tiles.h"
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
  Ledger& ledger;
  int64_t group;
  Points sources{plan, plan.batch, plan.slice, sizeof(Acc)};
  Points sums{plan, plan.batch, plan.block, sizeof(Acc)};
  // A piece of the filter is a slice of a block. At each point it holds [panel][source][column].
  Points filter{plan, plan.slice, plan.block, sizeof(Acc)};
};

// Transforms tiles of the source, and notes their exceptions. For one thread.
template <class Acc>
class SourceReader {
 public:
  explicit SourceReader(const SharedGroup<Acc>& shared)
      : reader_(shared.plan, shared.kernels, Matrix::kSourceToPoints,
                source_of(shared.call, shared.plan), shared.group, shared.sources),
        inspector_(shared.plan, shared.windows, shared.kernels) {}

  void read(Range tiles, Acc* points, Exceptions* exceptions) {
    reader_.read(tiles, points, [&](int64_t tile, const Acc* const* pixels) {
      *exceptions++ = inspector_.inspect(tile, pixels);
    });
  }

 private:
  TileReader<Acc> reader_;
  TileInspector<Acc> inspector_;
};

template <class Acc>
class FilterReader {
 public:
  explicit FilterReader(const SharedGroup<Acc>& shared)
      : shared_(shared),
        plan_(shared.plan),
        transform_(plan_, shared.kernels, Matrix::kFilterToPoints),
        tap_pitch_(spread(kSources * plan_.gemm.panel(), sizeof(Acc))),
        staged_(plan_.correlation.taps * tap_pitch_),
        rows_(TileTransform<Acc>::rows_at(staged_.data(), plan_.correlation.taps, tap_pitch_)),
        weights_(2 * plan_.block),
        taps_last_(shared.call, plan_.correlation, shared.kernels) {}

  // Returns whether Winograd's sums are accurate enough with these weights.
  bool read(int64_t block, int64_t slice, Acc* piece) {
    const GemmTile& gemm = plan_.gemm;
    const Range columns = plan_.nth_block(block);
    const Range sources = plan_.nth_slice(slice);
    Acc* totals = weights_.data();
    Acc* largest = totals + plan_.block;
    std::fill_n(totals, 2 * plan_.block, Acc{0});
    for (int64_t source = sources.begin; source < sources.end; source += kSources) {
      const Range some{source, std::min(source + kSources, sources.end)};
      for (int64_t column = 0; column < columns.size(); column += gemm.panel()) {
        const Range panel{columns.begin + column,
                          std::min(columns.begin + column + gemm.panel(), columns.end)};
        const int64_t width = round_up(panel.size(), gemm.lanes);
        stage(some, panel, width);
        shared_.kernels.weigh({staged_.data(), plan_.correlation.taps, tap_pitch_, some.size(),
                               width, totals + column, largest + column});
        transform_(rows_.data(), {0, some.size() * width},
                   piece + column * sources.size() + (source - sources.begin) * width,
                   shared_.filter.point_pitch);
      }
    }
    return suits_winograd(totals, largest, columns.size());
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
  std::vector<const Acc*> rows_;
  AlignedArray<Acc> weights_;
  StagedFilter<Acc> taps_last_;
};

// Sums a block over a batch of tiles, and stores it. For one thread.
template <class Acc>
class BlockSums {
 public:
  explicit BlockSums(const SharedGroup<Acc>& shared)
      : shared_(shared),
        plan_(shared.plan),
        finder_(plan_, false),
        transform_(plan_, shared.kernels, Matrix::kPointsToTarget),
        sums_(Use::kSums, shared.sums.part_pitch),
        rows_(TileTransform<Acc>::rows_at(sums_.data(), plan_.points, shared.sums.point_pitch)),
        outputs_(finder_.points() * plan_.block),
        offsets_(finder_.offsets()),
        tail_(shared.ledger) {
    for (int64_t& each : offsets_) each *= shared.call.problem.result_channels();
  }

  void add(const Acc* sources, int64_t tiles, int64_t block, int64_t slice,
           const Acc* piece) const {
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
        cut.multiply(shared_.kernels, {.a = sources + shared_.sources.offset(slice, point),
                                       .a_pitch = shared_.sources.row_pitch,
                                       .a_step = 1,
                                       .b = b,
                                       .b_pitch = cut.width * gemm.lanes,
                                       .c = sums_.data() + shared_.sums.offset(0, point) + column,
                                       .c_pitch = shared_.sums.row_pitch,
                                       .depth = depth,
                                       .tiles = 0,
                                       .resume = slice > 0,
                                       .ahead = shared_.call.prepared
                                                    ? reinterpret_cast<const char*>(b) + kAheadBytes
                                                    : nullptr});
      }
    }
  }

  // Adds each slice and stores, with a filter that is transformed already.
  void run(const Acc* sources, Range tiles, int64_t block, const Exceptions* exceptions,
           const auto& filter) {
    for (int64_t slice = 0; slice < plan_.slices(); ++slice) {
      add(sources, tiles.size(), block, slice, filter.piece(block, slice));
    }
    store(tiles, block, exceptions, filter.suits(block));
  }

  // Unless the filter `suits` Winograd, all outputs take plain sums.
  void store(Range tiles, int64_t block, const Exceptions* exceptions, bool suits) {
    const Epilogue& epilogue = shared_.call.epilogue;
    const Range columns = plan_.nth_block(block);
    const int64_t channels = shared_.call.problem.result_channels();
    const int64_t first = shared_.group * plan_.correlation.targets + columns.begin;
    const int64_t width = plan_.axis(kAxes - 1).targets();

    rough_.resize(tiles.size());
    for (int64_t row = 0; row < tiles.size(); ++row) {
      const auto [blank, rough] = exceptions[row];
      rough_[row] = suits ? rough : finder_.mask_of(tiles.begin + row) & ~blank;
    }
    summed_ = 0;

    tail_.start(tiles.begin / plan_.batch, {first, first + columns.size()});
    for (int64_t row = 0; row < tiles.size(); ++row) {
      const int64_t start = shared_.sums.offset(0, 0, row);
      transform_(rows_.data(), {start, start + columns.size()}, outputs_.data(), plan_.block);
      for_each_output(exceptions[row].blank,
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
        for (int64_t done = 0; done < count; done += width) {
          tail_.add(pixel * channels, std::span(offsets_).subspan(done, std::min(width, count)));
        }
      };
      if (const int64_t pixel = finder_.whole(tiles.begin + row); pixel >= 0) {
        finish(0, pixel, std::ssize(offsets_));
      } else {
        finder_.for_each_line(tiles.begin + row, finish);
      }
    }
    tail_.finish();
  }

 private:
  static constexpr int64_t kAheadBytes = 16 << 10;  // in a prepared filter, which is read in order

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
  std::vector<const Acc*> rows_;
  AlignedArray<Acc> outputs_;     // of one tile
  std::vector<int64_t> offsets_;  // in the result, of a whole tile's outputs
  Runner tail_;
  std::vector<OutputMask> rough_;  // of each tile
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
        pieces_(shared.plan.blocks() * slices_),
        pitch_(shared.filter.part_pitch),
        data_(static_cast<const Acc*>(shared.call.prepared)) {
    const int64_t size = shared.plan.filter_size(sizeof(Acc));
    if (data_) {
      data_ += shared.group * size;
      return;
    }
    if (!into) into = memory_.emplace(Use::kShared, size).data();
    data_ = into;
    share_out(pool, pieces_, [&](const Share& share) {
      FilterReader<Acc> reader(shared);
      share.for_each([&](int64_t i) {
        into[pieces_ * pitch_ + i] = reader.read(i / slices_, i % slices_, into + i * pitch_);
      });
    });
  }

  const Acc* piece(int64_t block, int64_t slice) const {
    return data_ + (block * slices_ + slice) * pitch_;
  }

  bool suits(int64_t block) const {
    const Acc* flags = data_ + pieces_ * pitch_ + block * slices_;
    return std::count(flags, flags + slices_, Acc{0}) == 0;
  }

 private:
  int64_t slices_;
  int64_t pieces_;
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
        const Scratch<Acc> sources(Use::kHalo, plan.slices() * shared.sources.part_pitch);
        BlockSums<Acc> sums(shared);
        SourceReader<Acc> reader(shared);
        std::vector<Exceptions> exceptions(plan.batch);
        Range read;
        share.for_each([&](int64_t item) {
          const Range tiles = nth_piece(item / plan.blocks(), plan.batch, plan.tiles());
          const int64_t block = item % plan.blocks();
          if (std::exchange(read, tiles) != tiles)
            reader.read(tiles, sources.data(), exceptions.data());
          sums.run(sources.data(), tiles, block, exceptions.data(), filter);
        });
      });
}

template <class Acc>
struct TilePoints {
  TilePoints(const SharedGroup<Acc>& shared, const Pool& pool, Range tiles)
      : memory(Use::kShared, shared.plan.slices() * shared.sources.part_pitch),
        exceptions(tiles.size()) {
    share_out(pool, tiles.size(), [&](const Share& share) {
      SourceReader<Acc> reader(shared);
      share.for_each_range([&](Range rows) {
        reader.read({tiles.begin + rows.begin, tiles.begin + rows.end},
                    memory.data() + shared.sources.offset(0, 0, rows.begin),
                    &exceptions[rows.begin]);
      });
    });
  }

  Scratch<Acc> memory;
  std::vector<Exceptions> exceptions;
};

template <class Acc>
void share_tiles(const SharedGroup<Acc>& shared, const Pool& pool) {
  const Winograd& plan = shared.plan;
  for (int64_t batch = 0; batch < plan.batches(); ++batch) {
    const Range tiles = nth_piece(batch, plan.batch, plan.tiles());
    const auto prepare = [&](const Pool& threads) {
      return TilePoints<Acc>(shared, threads, tiles);
    };
    prepare_then_work(
        shared, pool, prepare, [&](const TilePoints<Acc>& sources, const Share& share) {
          BlockSums<Acc> sums(shared);
          if (shared.call.prepared) {
            const FilterPoints<Acc> filter(shared, Pool{});
            return share.for_each([&](int64_t block) {
              sums.run(sources.memory.data(), tiles, block, sources.exceptions.data(), filter);
            });
          }
          const Scratch<Acc> piece(Use::kPanels, shared.filter.part_pitch);
          FilterReader<Acc> reader(shared);
          share.for_each([&](int64_t block) {
            bool suits = true;
            for (int64_t slice = 0; slice < plan.slices(); ++slice) {
              suits &= reader.read(block, slice, piece.data());
              sums.add(sources.memory.data(), tiles.size(), block, slice, piece.data());
            }
            sums.store(tiles, block, sources.exceptions.data(), suits);
          });
        });
  }
}

}  // namespace

template <class Acc>
void correlate(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const ChannelTable<Acc> table(call);
  const TileWindows windows(plan);
  Ledger ledger(call.epilogue.tail);
  for (int64_t group = 0; group < plan.correlation.groups; ++group) {
    const SharedGroup<Acc> shared{call, plan, windows, kernels, table, ledger, group};
    plan.shares_tiles ? share_tiles(shared, pool) : share_filter(shared, pool);
  }
  ledger.close(pool);
}

template <class Acc>
void transform_filter(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels,
                      const Pool& pool, Acc* memory) {
  const ChannelTable<Acc> table(call);
  const TileWindows windows(plan);
  Ledger ledger(nullptr);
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
