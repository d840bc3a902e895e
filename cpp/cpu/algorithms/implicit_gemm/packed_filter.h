// The filter, rearranged so that a register tile reads it front to back.
//
// The layout is [panel][slice][tap][step][vector], with the taps sorted by phase. Those that meet
// only padding are left out.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "cpu/algorithms/implicit_gemm/lookahead.h"
#include "cpu/algorithms/implicit_gemm/plan.h"
#include "cpu/algorithms/staged_filter.h"
#include "cpu/support/parallel.h"
#include "cpu/support/scratch.h"
#include "cpu/support/taps.h"

namespace jaxconv::cpu {

template <class Acc>
class PackedFilter {
 public:
  // It packs `into` that memory, if that is given, and not at all if the call is prepared.
  PackedFilter(const Call& call, const Tiling& tiling, const Kernels<Acc>& kernels,
               const Pool& pool, Acc* into = nullptr)
      : call_(call),
        tiling_(tiling),
        kernels_(kernels),
        taps_((tiling.unfolds ? taps_by_phase : live_taps_by_phase)(tiling.correlation.dims)),
        panel_size_(tiling.packed_panel_size()),
        memory_(Use::kShared, into || call.prepared ? 0 : tiling.shared_filter_size()),
        own_(into ? into : memory_.data()),
        data_(call.prepared ? static_cast<const Acc*>(call.prepared) : own_) {
    if (tiling.lanes == Lanes::kGroups && tiling.correlation.target_pitch != 1 &&
        tiling.correlation.groups > 1 && !tiling.one_to_one()) {
      for (int64_t column = 0; column < tiling.group_columns(); ++column) {
        column_offsets_.push_back(tiling.correlation.column_offset(column));
      }
    }

    if (into || (!call.prepared && !tiling.packs_in_cache())) {
      pack_all(pool.for_copying(tiling.packed_filter_size()));
    }
  }

  const List<Tap>& taps() const { return taps_; }

  const Acc* weights(const Panel& panel, Range sources, int64_t tap) const {
    return data_ + offset(panel, sources, tap);
  }

  // Where w itself holds a tap's weights. `columns` count over all groups.
  Lookahead::Rows rows_in_w(int64_t tap, Range sources, Range columns) const {
    const Correlation& correlation = tiling_.correlation;
    const bool sources_last = correlation.sources_last;
    const int64_t span = sources.size() * correlation.source_pitch;
    return {.array = call_.b,
            .element_bytes = bytes_of(call_.problem.type),
            .first = correlation.filter_offset(taps_[tap].index) +
                     correlation.column_offset(columns.begin) +
                     sources.begin * correlation.source_pitch,
            .length = sources_last ? span : columns.size(),
            .count = sources_last ? std::min(columns.size(), correlation.targets)
                                  : span / correlation.row_pitch,
            .pitch = correlation.row_pitch};
  }

  // Packs some taps of neighbouring panels as [panel][tap][step][vector], `pitch` apart. It takes a
  // few rows at a time, so that w is read in order.
  void pack_round(std::span<const Panel> panels, Range sources, Range taps, Acc* target,
                  int64_t pitch) const {
    if (call_.problem.taps_last) {
      StagedFilter<Acc> staged(call_, tiling_.correlation, kernels_);
      for (const Panel& panel : panels)
        pack_taps(staged, panel, sources, std::exchange(target, target + pitch));
      return;
    }
    const int64_t rows = tiling_.correlation.sources_last ? sources.size() : 16;
    for (int64_t tap = 0; tap < taps.size(); ++tap) {
      for (int64_t row = 0; row < sources.size(); row += rows) {
        const Range part{sources.begin + row, std::min(sources.end, sources.begin + row + rows)};
        const int64_t step = tap * tiling_.steps(sources.size()) + tiling_.steps(row);
        for (size_t i = 0; i < panels.size(); ++i) {
          pack(panels[i], part, taps.begin + tap,
               target + i * pitch + step * panels[i].vectors * tiling_.lane_count);
        }
      }
    }
  }

 private:
  int64_t offset(const Panel& panel, Range sources, int64_t tap) const {
    const int64_t step = tiling_.steps(sources.begin) * tiling_.correlation.taps +
                         tap * tiling_.steps(sources.size());
    return panel.index * panel_size_ + step * panel.vectors * tiling_.lane_count;
  }

  // All of them, from a filter that has them last.
  void pack_taps(StagedFilter<Acc>& staged, const Panel& panel, Range sources, Acc* target) const {
    const int64_t width = panel.vectors * tiling_.lane_count;
    for (int64_t first = sources.begin; first < sources.end; first += staged.kSources) {
      staged.stage({first, std::min(first + staged.kSources, sources.end)},
                   {panel.column, panel.column + panel.columns}, width);
      for (int64_t tap = 0; tap < std::ssize(taps_); ++tap) {
        staged.copy_tap(taps_[tap].index,
                        target + (tap * sources.size() + first - sources.begin) * width);
      }
    }
    halve(panel, target, std::ssize(taps_) * sources.size());
  }

  // The inner loop follows w's last axis, which holds either the panels or the slices.
  void pack_all(const Pool& pool) const {
    const List<Panel> panels = tiling_.panels_of(tiling_.all_panels());
    const int64_t slices = tiling_.slices();
    if (call_.problem.taps_last) {
      return parallel_for(pool, std::ssize(panels) * slices, [&](int64_t begin, int64_t end) {
        StagedFilter<Acc> staged(call_, tiling_.correlation, kernels_);
        for (int64_t item = begin; item < end; ++item) {
          const Range sources = tiling_.nth_slice(item % slices);
          pack_taps(staged, panels[item / slices], sources,
                    own_ + offset(panels[item / slices], sources, 0));
        }
      });
    }
    const bool slices_inner = tiling_.correlation.sources_last && slices > 1;
    const int64_t outer = slices_inner ? std::ssize(panels) : slices;
    const int64_t inner = slices_inner ? slices : std::ssize(panels);
    parallel_for(pool, std::ssize(taps_) * outer, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        for (int64_t i = 0; i < inner; ++i) {
          const Panel& panel = panels[slices_inner ? item % outer : i];
          const Range sources = tiling_.nth_slice(slices_inner ? i : item % outer);
          pack(panel, sources, item / outer, own_ + offset(panel, sources, item / outer));
        }
      }
    });
  }

  void pack(const Panel& panel, Range sources, int64_t tap, Acc* target) const {
    const Correlation& correlation = tiling_.correlation;
    const int64_t lanes = tiling_.lane_count;
    const int64_t width = panel.vectors * lanes;
    const bool scattered = !column_offsets_.empty();
    const bool across_groups = tiling_.lanes == Lanes::kGroups && tiling_.one_to_one();
    Copy<Acc> copy{.source = call_.b,
                   .type = call_.problem.type,
                   .first = correlation.filter_offset(taps_[tap].index) +
                            sources.begin * correlation.source_pitch +
                            (scattered ? 0 : correlation.column_offset(panel.column)),
                   .row_pitch = correlation.source_pitch,
                   .column_pitch = across_groups ? 1 : correlation.target_pitch,
                   .picks = scattered ? &column_offsets_[panel.column] : nullptr,
                   .target = target,
                   .target_pitch = width,
                   .rows = sources.size(),
                   .columns = panel.columns,
                   .padded_columns = width};
    if (tiling_.lanes == Lanes::kPacked) {
      std::fill(target + sources.size() * width, target + tiling_.steps(sources.size()) * width, 0);
      pack_terms(copy, sources.end == correlation.sources ? tiling_.missing_terms : 0);
    } else if (tiling_.lanes != Lanes::kReduction) {
      kernels_.copy(copy);
    }
    if (tiling_.lanes != Lanes::kReduction) return halve(panel, target, sources.size());

    // Each step has one vector of source channels per column: whole steps, then the ragged one.
    const int64_t whole = sources.size() / lanes;
    const int64_t ragged = sources.size() % lanes;
    copy.row_pitch = lanes * correlation.source_pitch;
    copy.column_pitch = correlation.source_pitch;
    copy.rows = whole;
    copy.columns = copy.padded_columns = lanes;
    for (int64_t column = 0; column < panel.columns; ++column) {
      kernels_.copy(copy);
      if (ragged > 0) {
        Copy<Acc> last = copy;
        last.first += whole * copy.row_pitch;
        last.target += whole * width;
        last.rows = 1;
        last.columns = ragged;
        kernels_.copy(last);
      }
      copy.first += correlation.target_pitch;
      copy.target += lanes;
    }
  }

  // A halved tile reads the columns of two steps interleaved.
  void halve(const Panel& panel, Acc* rows, int64_t steps) const {
    if (panel.halves == 0) return;
    const int64_t width = panel.vectors * tiling_.lane_count;
    Acc both[kMaxVectorBytes / sizeof(Acc) * kMaxVectors * 2];
    for (; steps > 0; steps -= 2, rows += 2 * width) {
      for (int64_t column = 0; column < width; ++column) {
        both[2 * column] = rows[column];
        both[2 * column + 1] = rows[width + column];
      }
      std::copy_n(both, 2 * width, rows);
    }
  }

  // The last row lacks its `missing` last terms.
  void pack_terms(Copy<Acc> copy, int64_t missing) const {
    const int64_t terms = packed_terms(copy.type);
    if (tiling_.correlation.sources_last &&
        tiling_.missing_terms == 0) {  // w holds them side by side already
      copy.type = accumulator_of(copy.type);
      copy.first /= terms;
      copy.row_pitch /= terms;
      copy.column_pitch /= terms;
      return kernels_.copy(copy);
    }
    const int64_t count = copy.rows * copy.target_pitch;
    const AlignedArray<Acc> widened(count);
    Acc* const packed = std::exchange(copy.target, widened.data());
    for (int64_t term = 0; term < terms; ++term, copy.first += copy.row_pitch / terms) {
      if (term == terms - missing) {
        --copy.rows;
        std::fill_n(widened.data() + copy.rows * copy.target_pitch, copy.target_pitch, 0);
      }
      kernels_.copy(copy);
      kernels_.push_terms(widened.data(), packed, count);
    }
  }

  const Call& call_;
  const Tiling& tiling_;
  const Kernels<Acc>& kernels_;
  List<Tap> taps_;
  List<int64_t> column_offsets_;  // only where a panel's columns are unevenly spaced in w
  int64_t panel_size_;
  Scratch<Acc> memory_;
  Acc* own_;  // where it packs
  const Acc* data_;
};

}  // namespace jaxconv::cpu
