// Winograd's fprop and dgrad. The rows of each product are tiles, and its depth is a slice.
#include <bit>
#include <utility>
#include <vector>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/channel_table.h"
#include "cpu/algorithms/normalization/tally.h"
#include "cpu/algorithms/winograd/exactness.h"
#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/runtime/scratch.h"

namespace jaxconv::cpu {
namespace {

// What the threads share while they work on one group.
template <class Acc>
struct Shared {
  const Call& call;
  const Winograd& plan;
  const Kernels<Acc>& kernels;
  const ChannelTable<Acc>& table;
  Ledger& ledger;
  int64_t group;
  Points sources{plan, plan.batch, plan.slice, sizeof(Acc)};
  Points sums{plan, plan.batch, plan.block, sizeof(Acc)};
  // A piece of the filter is a slice of a block. At each point it holds [panel][source][column].
  Points filter{plan, plan.slice, plan.block, sizeof(Acc)};
};

// Transforms tiles of the source, and notes their blank windows. For one thread.
template <class Acc>
class SourceReader {
 public:
  explicit SourceReader(const Shared<Acc>& shared)
      : reader_(shared.plan, shared.kernels, Matrix::kSourceToPoints, source_of(shared),
                shared.group, shared.sources),
        windows_(shared.plan, shared.plan.correlation.sources) {}

  void read(Range tiles, Acc* points, OutputMask* blanks) {
    reader_.read(tiles, points,
                 [&](const Acc* const* pixels) { *blanks++ = windows_.find(pixels); });
  }

 private:
  static Operand source_of(const Shared<Acc>& shared) {
    const Correlation& correlation = shared.plan.correlation;
    return {shared.call.a, shared.call.problem.type, correlation.groups * correlation.sources};
  }

  TileReader<Acc> reader_;
  BlankWindows<Acc> windows_;
};

template <class Acc>
class FilterReader {
 public:
  explicit FilterReader(const Shared<Acc>& shared)
      : shared_(shared),
        correlation_(shared.plan.correlation),
        transform_(shared.plan, shared.kernels, Matrix::kFilterToPoints),
        tap_pitch_(spread(kSources * shared.plan.gemm.panel(), sizeof(Acc))),
        staged_(correlation_.taps * tap_pitch_),
        rows_(TileTransform<Acc>::rows_at(staged_.data(), correlation_.taps, tap_pitch_)) {}

  void read(int64_t block, int64_t slice, Acc* piece) const {
    const GemmTile& gemm = shared_.plan.gemm;
    const Range columns = shared_.plan.nth_block(block);
    const Range sources = shared_.plan.nth_slice(slice);
    for (int64_t source = 0; source < sources.size(); source += kSources) {
      const int64_t count = std::min(kSources, sources.size() - source);
      for (int64_t column = 0; column < columns.size(); column += gemm.panel()) {
        const int64_t panel = std::min(gemm.panel(), columns.size() - column);
        const int64_t width = round_up(panel, gemm.lanes);
        const int64_t first = shared_.group * correlation_.group_pitch +
                              (sources.begin + source) * correlation_.source_pitch +
                              (columns.begin + column) * correlation_.target_pitch;
        for (int64_t tap = 0; tap < correlation_.taps; ++tap) {
          shared_.kernels.copy({.source = shared_.call.b,
                                .type = shared_.call.problem.type,
                                .first = first + correlation_.filter_offset(tap),
                                .row_pitch = correlation_.source_pitch,
                                .column_pitch = correlation_.target_pitch,
                                .picks = nullptr,
                                .target = staged_.data() + tap * tap_pitch_,
                                .target_pitch = width,
                                .rows = count,
                                .columns = panel,
                                .padded_columns = width});
        }
        transform_(rows_.data(), {0, count * width},
                   piece + column * sources.size() + source * width, shared_.filter.point_pitch);
      }
    }
  }

 private:
  static constexpr int64_t kSources = 16;  // at a time: a cache line of each of dgrad's rows

  const Shared<Acc>& shared_;
  const Correlation& correlation_;
  TileTransform<Acc> transform_;
  int64_t tap_pitch_;
  AlignedArray<Acc> staged_;
  std::vector<const Acc*> rows_;
};

// Sums a block over a batch of tiles, and stores it. For one thread.
template <class Acc>
class BlockSums {
 public:
  explicit BlockSums(const Shared<Acc>& shared)
      : shared_(shared),
        plan_(shared.plan),
        finder_(plan_, false),
        transform_(plan_, shared.kernels, Matrix::kPointsToTarget),
        sums_(Use::kSums, shared.sums.part_pitch),
        rows_(TileTransform<Acc>::rows_at(sums_.data(), plan_.points, shared.sums.point_pitch)),
        outputs_(finder_.points() * plan_.block),
        tally_(shared.ledger) {
    for (int64_t i = 0; i < plan_.axis(kAxes - 1).targets(); ++i) {
      line_.push_back(i * finder_.pixel_step() * shared.call.problem.result_channels());
    }
  }

  void add(const Acc* sources, int64_t tiles, int64_t block, int64_t slice,
           const Acc* piece) const {
    const GemmTile& gemm = plan_.gemm;
    const int64_t columns = plan_.nth_block(block).size();
    const int64_t depth = plan_.nth_slice(slice).size();
    for (int64_t point = 0; point < std::ssize(rows_); ++point) {
      for (int64_t column = 0; column < columns; column += gemm.panel()) {
        const int64_t width = round_up(std::min(gemm.panel(), columns - column), gemm.lanes);
        gemm.multiply(shared_.kernels,
                      {.a = sources + shared_.sources.offset(slice, point),
                       .a_pitch = shared_.sources.row_pitch,
                       .a_step = 1,
                       .b = piece + shared_.filter.offset(0, point) + column * depth,
                       .b_pitch = width,
                       .c = sums_.data() + shared_.sums.offset(0, point) + column,
                       .c_pitch = shared_.sums.row_pitch,
                       .depth = depth,
                       .tiles = 0,
                       .resume = slice > 0},
                      tiles, width);
      }
    }
  }

  void store(Range tiles, int64_t block, const OutputMask* blanks) {
    const Epilogue& epilogue = shared_.call.epilogue;
    const Range columns = plan_.nth_block(block);
    const int64_t channels = shared_.call.problem.result_channels();
    const int64_t first = shared_.group * plan_.correlation.targets + columns.begin;

    tally_.start(tiles.begin / plan_.batch, {first, first + columns.size()});
    for (int64_t row = 0; row < tiles.size(); ++row) {
      const int64_t start = shared_.sums.offset(0, 0, row);
      transform_(rows_.data(), {start, start + columns.size()}, outputs_.data(), plan_.block);
      for (OutputMask left = blanks[row]; left != 0; left &= left - 1) {
        std::fill_n(outputs_.data() + std::countr_zero(left) * plan_.block, columns.size(), Acc{0});
      }
      finder_.for_each_line(tiles.begin + row, [&](int64_t point, int64_t pixel, int64_t count) {
        shared_.kernels.apply_epilogue({.epilogue = &epilogue,
                                        .sums = outputs_.data() + point * plan_.block,
                                        .sums_pitch = plan_.block,
                                        .per_channel = shared_.table.from(first),
                                        .first = pixel * channels + first,
                                        .result_rows = line_.data(),
                                        .rows = count,
                                        .columns = columns.size()});
        tally_.add(pixel * channels, std::span(line_).first(count));
      });
    }
    tally_.finish();
  }

 private:
  const Shared<Acc>& shared_;
  const Winograd& plan_;
  TileFinder finder_;
  TileTransform<Acc> transform_;
  Scratch<Acc> sums_;
  std::vector<const Acc*> rows_;
  AlignedArray<Acc> outputs_;  // of one tile
  std::vector<int64_t> line_;  // offsets in the result along a tile's last axis
  Tally tally_;
};

// Has the threads prepare something together and then work with it, unless the plan duplicates it.
template <class Acc>
void prepare_then_work(const Shared<Acc>& shared, const Pool& pool, const auto& prepare,
                       const auto& work) {
  const int64_t items = shared.plan.items(shared.call.problem.pass);
  if (shared.plan.duplicates) {
    return share_out(pool, items, [&](const Share& share) { work(prepare(Pool{}), share); });
  }
  const auto prepared = prepare(pool);
  share_out(pool, items, [&](const Share& share) { work(prepared, share); });
}

template <class Acc>
struct FilterPoints {
  FilterPoints(const Shared<Acc>& shared, const Pool& pool)
      : slices(shared.plan.slices()),
        pitch(shared.filter.part_pitch),
        memory(Use::kShared, shared.plan.blocks() * slices * pitch) {
    share_out(pool, shared.plan.blocks() * slices, [&](const Share& share) {
      const FilterReader<Acc> reader(shared);
      share.for_each(
          [&](int64_t i) { reader.read(i / slices, i % slices, memory.data() + i * pitch); });
    });
  }

  const Acc* piece(int64_t block, int64_t slice) const {
    return memory.data() + (block * slices + slice) * pitch;
  }

  int64_t slices;
  int64_t pitch;
  Scratch<Acc> memory;
};

template <class Acc>
void share_filter(const Shared<Acc>& shared, const Pool& pool) {
  const Winograd& plan = shared.plan;
  const auto prepare = [&](const Pool& threads) { return FilterPoints<Acc>(shared, threads); };
  prepare_then_work(
      shared, pool, prepare, [&](const FilterPoints<Acc>& filter, const Share& share) {
        const Scratch<Acc> sources(Use::kHalo, plan.slices() * shared.sources.part_pitch);
        BlockSums<Acc> sums(shared);
        SourceReader<Acc> reader(shared);
        std::vector<OutputMask> blanks(plan.batch);
        Range read;
        share.for_each([&](int64_t item) {
          const Range tiles = nth_piece(item / plan.blocks(), plan.batch, plan.tiles());
          const int64_t block = item % plan.blocks();
          if (std::exchange(read, tiles) != tiles)
            reader.read(tiles, sources.data(), blanks.data());
          for (int64_t slice = 0; slice < plan.slices(); ++slice) {
            sums.add(sources.data(), tiles.size(), block, slice, filter.piece(block, slice));
          }
          sums.store(tiles, block, blanks.data());
        });
      });
}

template <class Acc>
struct TilePoints {
  TilePoints(const Shared<Acc>& shared, const Pool& pool, Range tiles)
      : memory(Use::kShared, shared.plan.slices() * shared.sources.part_pitch),
        blanks(tiles.size()) {
    share_out(pool, tiles.size(), [&](const Share& share) {
      SourceReader<Acc> reader(shared);
      share.for_each_range([&](Range rows) {
        reader.read({tiles.begin + rows.begin, tiles.begin + rows.end},
                    memory.data() + shared.sources.offset(0, 0, rows.begin), &blanks[rows.begin]);
      });
    });
  }

  Scratch<Acc> memory;
  std::vector<OutputMask> blanks;
};

template <class Acc>
void share_tiles(const Shared<Acc>& shared, const Pool& pool) {
  const Winograd& plan = shared.plan;
  for (int64_t batch = 0; batch < plan.batches(); ++batch) {
    const Range tiles = nth_piece(batch, plan.batch, plan.tiles());
    const auto prepare = [&](const Pool& threads) {
      return TilePoints<Acc>(shared, threads, tiles);
    };
    prepare_then_work(
        shared, pool, prepare, [&](const TilePoints<Acc>& sources, const Share& share) {
          const Scratch<Acc> piece(Use::kPanels, shared.filter.part_pitch);
          const FilterReader<Acc> reader(shared);
          BlockSums<Acc> sums(shared);
          share.for_each([&](int64_t block) {
            for (int64_t slice = 0; slice < plan.slices(); ++slice) {
              reader.read(block, slice, piece.data());
              sums.add(sources.memory.data(), tiles.size(), block, slice, piece.data());
            }
            sums.store(tiles, block, sources.blanks.data());
          });
        });
  }
}

}  // namespace

template <class Acc>
void correlate(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const ChannelTable<Acc> table(call);
  const int64_t sample_tiles = plan.tiles() / call.problem.batch;
  Ledger ledger(call, ceil_div(sample_tiles - 1, plan.batch) + 1,
                std::min(sample_tiles, plan.batch) * volume(plan.tile));
  for (int64_t group = 0; group < plan.correlation.groups; ++group) {
    const Shared<Acc> shared{call, plan, kernels, table, ledger, group};
    plan.shares_tiles ? share_tiles(shared, pool) : share_filter(shared, pool);
  }
  ledger.close(pool);
}

template void correlate(const Call&, const Winograd&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const Winograd&, const Kernels<double>&, const Pool&);

}  // namespace jaxconv::cpu
