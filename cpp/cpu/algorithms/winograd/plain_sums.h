// Sums single outputs of Winograd's tiles again, as an im2col GEMM would.
#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/algorithms/winograd/windows.h"

namespace jaxconv::cpu {

// For one thread and one group.
template <class Acc>
class PlainSums {
 public:
  // The tiles of one call share the packing of the filter.
  static constexpr int64_t kMaxRows = 128;

  PlainSums(const Call& call, const Winograd& plan, const TileWindows& windows,
            const Kernels<Acc>& kernels, int64_t group)
      : call_(call),
        plan_(plan),
        windows_(windows),
        kernels_(kernels),
        group_(group),
        finder_(plan, true),
        depth_pitch_(spread(plan.slice, sizeof(Acc))),
        gathered_(kMaxRows * depth_pitch_),
        panel_(plan.slice * plan.gemm.panel()),
        sums_(kMaxRows * plan.block) {}

  // Sums a block for the outputs in `masks`, which belong to the tiles from `first` on. It stops
  // before a tile that would not fit, and returns how many it has covered.
  int64_t sum(int64_t first, std::span<const OutputMask> masks, int64_t block) {
    rows_.clear();
    pixels_.clear();
    int64_t count = 0;
    for (; count < std::ssize(masks); ++count) {
      if (std::ssize(rows_) + std::popcount(masks[count]) > kMaxRows) break;
      if (masks[count] != 0) add_rows(first + count, masks[count]);
    }
    std::ranges::sort(rows_, {}, [](const Row& row) { return std::pair(row.phase, row.number); });
    places_.resize(rows_.size());
    for (int64_t r = 0; r < std::ssize(rows_); ++r) places_[rows_[r].number] = r;
    for (auto begin = rows_.begin(); begin != rows_.end();) {
      const auto end = std::ranges::upper_bound(rows_, begin->phase, {}, &Row::phase);
      sum_phase({begin - rows_.begin(), end - rows_.begin()}, plan_.nth_block(block));
      begin = end;
    }
    taken_ = 0;
    return count;
  }

  // The sums of those outputs, one after another.
  const Acc* next() { return sums_.data() + places_[taken_++] * plan_.block; }

 private:
  struct Row {
    int64_t origin;  // in `pixels_`
    int64_t phase;
    int64_t number;
  };

  void add_rows(int64_t tile, OutputMask mask) {
    const int64_t start = std::ssize(pixels_);
    pixels_.resize(start + windows_.pixels, kZeroPixel);
    finder_.for_each_line(tile, [&](int64_t point, int64_t pixel, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        pixels_[start + point + i] = pixel + i * finder_.pixel_step();
      }
    });
    for (; mask != 0; mask &= mask - 1) {
      const auto [origin, phase] = windows_.outputs[std::countr_zero(mask)];
      rows_.push_back({start + origin, phase, std::ssize(rows_)});
    }
  }

  void sum_phase(Range rows, Range columns) {
    const GemmTile& gemm = plan_.gemm;
    bool resume = false;
    for (const TileWindows::Tap& tap : windows_.taps[rows_[rows.begin].phase]) {
      for (int64_t slice = 0; slice < plan_.slices(); ++slice, resume = true) {
        const Range sources = plan_.nth_slice(slice);
        gather(rows, tap.pixel, sources);
        for (int64_t column = 0; column < columns.size(); column += gemm.panel()) {
          const Range panel{columns.begin + column,
                            std::min(columns.begin + column + gemm.panel(), columns.end)};
          const int64_t width = round_up(panel.size(), gemm.lanes);
          kernels_.copy(
              filter_copy(call_, plan_, group_, tap.number, sources, panel, panel_.data()));
          gemm.multiply(kernels_,
                        {.a = gathered_.data(),
                         .a_pitch = depth_pitch_,
                         .a_step = 1,
                         .b = panel_.data(),
                         .b_pitch = width,
                         .c = sums_.data() + rows.begin * plan_.block + column,
                         .c_pitch = plan_.block,
                         .depth = sources.size(),
                         .tiles = 0,
                         .resume = resume},
                        rows.size(), width);
        }
      }
    }
  }

  void gather(Range rows, int64_t tap_pixel, Range sources) {
    const Correlation& correlation = plan_.correlation;
    const Operand source = source_of(call_, plan_);
    Acc* target = gathered_.data();
    for (int64_t r = rows.begin; r < rows.end; ++r, target += depth_pitch_) {
      const int64_t pixel = pixels_[rows_[r].origin + tap_pixel];
      if (pixel == kZeroPixel) {
        std::fill_n(target, sources.size(), Acc{0});
        continue;
      }
      const Operand::Place place = source.place_of(pixel);
      kernels_.copy({.source = place.array,
                     .type = call_.problem.type,
                     .first = (place.pixel * correlation.groups + group_) * correlation.sources +
                              sources.begin,
                     .row_pitch = 0,
                     .column_pitch = 1,
                     .picks = nullptr,
                     .target = target,
                     .target_pitch = depth_pitch_,
                     .rows = 1,
                     .columns = sources.size(),
                     .padded_columns = sources.size()});
    }
  }

  const Call& call_;
  const Winograd& plan_;
  const TileWindows& windows_;
  const Kernels<Acc>& kernels_;
  int64_t group_;
  TileFinder finder_;
  int64_t depth_pitch_;
  AlignedArray<Acc> gathered_;  // one tap's slice for each row
  AlignedArray<Acc> panel_;
  AlignedArray<Acc> sums_;
  List<Row> rows_;        // by phase
  List<int64_t> places_;  // of each row among those, by its number
  List<int64_t> pixels_;  // of the source, for each tile that has rows
  int64_t taken_ = 0;
};

}  // namespace jaxconv::cpu
