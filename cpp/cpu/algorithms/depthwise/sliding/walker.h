// What the three sliding passes share: the order of the taps, and the way through a region.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "cpu/algorithms/depthwise/sliding/plan.h"
#include "cpu/algorithms/operand.h"
#include "cpu/support/taps.h"

namespace jaxconv::cpu {

// By phase, and within one in the order of the source pixels that they read.
inline List<Tap> taps_in_reading_order(const Dims& dims) {
  List<Tap> taps = taps_by_phase(dims);
  if (dims.back().transposed) {
    std::ranges::sort(taps, {}, [](const Tap& tap) { return std::pair(tap.phase, -tap.index); });
  }
  return taps;
}

// Walks the tiles of regions, and describes each to the kernel. For one thread.
template <class Acc>
class Walker {
 public:
  // `target` is the result, or in wgrad dy.
  Walker(const Call& call, const Sliding& plan, const List<Tap>& taps, const void* target)
      : plan_(plan),
        dims_(plan.correlation.dims),
        row_(dims_.back()),
        spacing_(plan.tap_spacing()),
        stride_(row_.source_step()),
        element_bytes_(bytes_of(call.problem.type)),
        pixel_bytes_(plan.channels() * element_bytes_),
        prefetches_target_(call.problem.pass == Pass::kWgrad ||
                           prefetches_results(plan.correlation, plan.lanes * element_bytes_)),
        source_(static_cast<const char*>(call.a)),
        target_(static_cast<const char*>(target)),
        source_pitches_(row_major_pitches(dims_.each(&Dim::source), 1)),
        target_pitches_(row_major_pitches(dims_.each(&Dim::target), 1)),
        skips_padding_(!plan.has_four_rows && !call.fill.is_unsigned &&
                       stored_padding(call.fill) == 0),
        padding_(pixel_bytes_, stored_padding(call.fill)),
        phases_(plan.correlation.phases) {
    const Coordinates phases = dims_.each(&Dim::phases);
    for (int64_t index = 0; index < std::ssize(phases_); ++index)
      phases_[index].at = unravel(index, phases);
    for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
      Coordinates offset{};
      for (int i = 0; i < kAxes; ++i) offset[i] = dims_[i].offset(taps[tap].at[i]);
      List<TapRow>& rows = phases_[taps[tap].phase].rows;
      if (rows.empty() ||
          !std::equal(offset.begin(), offset.end() - 1, rows.back().offset.begin())) {
        rows.push_back({offset, tap, 0});
      }
      ++rows.back().taps;
    }
    if (plan.lines == 1) return;
    // The rows that only the lower line reads count as further rows of taps.
    two_lines_ = phases_.front();
    for (int64_t more = 0; more < dims_[2].source_step(); ++more) {
      TapRow row = two_lines_.rows.back();
      ++row.offset[2];
      row.first += row.taps;
      two_lines_.rows.push_back(row);
    }
  }

  // Calls tile(job, pixel of the target) for each stack of tiles, and done(pixels) after each row's
  // last.
  template <class Tile, class Done = void (*)(Range)>
  void walk(
      const Region& region, Sweep<Acc> job, int64_t first_channel, const Tile& tile,
      const Done& done = [](Range) {}) {
    job.streams = streams_;
    for_each_row(region.extents, [&](Coordinates at) {
      if (at[2] % plan_.lines != 0) return;
      job.lines = at[2] + 1 < region.extents[2] ? plan_.lines : 1;
      for (int i = 0; i < kAxes; ++i) at[i] += region.origin[i];
      for (const Phase& phase : job.lines == 2 ? std::span(&two_lines_, 1) : std::span(phases_)) {
        // The last position along an axis may lack its later phases.
        const auto positions = [&](int i) {
          return ceil_div(dims_[i].target() - phase.at[i], dims_[i].target_step());
        };
        if (at[1] >= positions(1) || at[2] >= positions(2)) continue;
        const int64_t end =
            std::min(region.origin.back() + region.extents.back(), positions(kAxes - 1));
        for (Coordinates line = at; line.back() < std::min(end, at.back() + spacing_);
             ++line.back()) {
          walk_line(line, ceil_div(end - line.back(), spacing_), phase, job, first_channel, tile);
        }
        if (phase.at.back() + 1 < row_.phases()) continue;
        const int64_t row = pixel_of({at[0], at[1], at[2], 0}, phase) - phase.at.back();
        const int64_t last = (at.back() + region.extents.back()) * row_.target_step();
        for (int64_t n = 0, start = row; n < job.lines; ++n, start += row_.target()) {
          done(
              Range{start + at.back() * row_.target_step(), start + std::min(last, row_.target())});
        }
      }
    });
  }

  // In pixels, from one position of a tile to the next.
  int64_t target_step() const { return std::min(spacing_ * row_.target_step(), row_.target()); }

 private:
  // The taps of a phase that differ only along the last axis.
  struct TapRow {
    Coordinates offset;  // of the first
    int64_t first;
    int64_t taps;
  };

  struct Phase {
    Coordinates at;
    List<TapRow> rows;
  };

  // The places in a table of the pixels that one row of taps meets along a line.
  struct Slots {
    int64_t start;  // the column of the first
    int64_t count;
    Range inside;  // the image
    Range read;    // from the image, with its borders. The others are padding.
    Range live;    // whose terms count
  };

  int64_t pixel_of(const Coordinates& at, const Phase& phase) const {
    int64_t pixel = 0;
    for (int i = 0; i < kAxes; ++i)
      pixel += (at[i] * dims_[i].target_step() + phase.at[i]) * target_pitches_[i];
    return pixel;
  }

  template <class Tile>
  void walk_line(const Coordinates& at, int64_t positions, const Phase& phase, Sweep<Acc>& job,
                 int64_t first_channel, const Tile& tile) {
    list_segments(at, positions, phase, first_channel);
    job.segments = segments_.data();
    job.segments_end = segments_.data() + segments_.size();
    job.row_slots = row_slots_;
    if (plan_.has_four_rows) {
      job.lower_taps = -plan_.line_words();
      job.upper_end = job.segments_end;
    } else if (job.lines == 2) {
      const auto from_tap = [&](int64_t tap) {
        return std::ranges::lower_bound(job.segments, job.segments_end, tap, {}, &Segment::tap);
      };
      job.lower_taps = dims_[2].source_step() * row_.taps();
      job.lower_begin = from_tap(job.lower_taps);
      job.upper_end = from_tap(plan_.correlation.taps);
    }
    const int64_t pixel = pixel_of(at, phase);
    const int64_t even = even_piece(positions, kMaxRows);
    const int64_t height = job.lines == 2 ? Sliding::height_for(even, 2) : even;
    const bool streams = plan_.prefetches && plan_.blocks == 1 && spacing_ == 1;
    for (int64_t position = 0; position < positions; position += job.tiles * job.positions) {
      job.at = position * stride_;
      job.positions = std::min(height, positions - position);
      job.tiles = std::min(plan_.stack, (positions - position) / job.positions);
      const int64_t tile_pixel = pixel + position * target_step();
      job.stream_count = streams ? list_streams(job, tile_pixel, phase) : 0;
      tile(job, tile_pixel);
    }
  }

  // The compiler vectorises it, since nothing that it stores can change its arguments.
  static void list_evenly(const void** table, int64_t count, const char* pixel, int64_t step) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) table[i] = pixel + i * step;
  }

  Slots slots_of(int64_t first, int64_t positions, const TapRow& row) const {
    const int64_t start = first * stride_ + row.offset.back();
    const int64_t used = (positions - 1) * stride_ + row.taps;
    const auto slots_before = [&](int64_t pixel) {
      return std::min(used, ceil_div(std::max<int64_t>(pixel - start, 0), spacing_));
    };
    const Range inside{slots_before(0), slots_before(row_.source())};
    const Range read = is_uniform(row_.axis.border) ? inside : Range{0, used};
    // The last tile may be too tall, and the last fold too long.
    const int64_t count = used + (kMaxRows - 1) * stride_ + (is_folded() ? 3 : 0);
    return {start, count, inside, read, skips_padding_ ? read : Range{0, used}};
  }

  void list_pixels(const void** table, const Slots& slots, const char* origin, int64_t taps) {
    const auto& [start, count, inside, read, live] = slots;
    const auto address = [&](int64_t slot) {
      return origin + row_.pixel_at(slots.start + slot * spacing_) * pixel_bytes_;
    };
    const int64_t step = std::min(spacing_, row_.source()) * pixel_bytes_;
    const char* first = address(inside.begin);
    std::fill(table, table + read.begin, padding_.data());
    for (int64_t i = read.begin; i < inside.begin; ++i) table[i] = address(i);
    list_evenly(table + inside.begin, inside.size(), first, step);
    for (int64_t i = inside.end; i < read.end; ++i) table[i] = address(i);
    std::fill(table + read.end, table + count, padding_.data());
    fresh_rows_.push_back(first + (taps - inside.begin) * step);
  }

  // It is null if that row of taps lies in the padding.
  const char* source_row(const Coordinates& at, const TapRow& row, int64_t first_channel) const {
    const auto along = [&](int i) {
      return dims_[i].pixel_at(at[i] * dims_[i].source_step() + row.offset[i]);
    };
    const Coordinates start{at[0], along(1), along(2), 0};
    if (start[1] == kZeroPixel || start[2] == kZeroPixel) return nullptr;
    return source_ + dot(start, source_pitches_) * pixel_bytes_ + first_channel * element_bytes_;
  }

  // Whether the four terms of a dot product are pieces of one row of taps.
  bool is_folded() const { return plan_.has_four_rows && plan_.is_one_row(); }

  void list_segments(const Coordinates& at, int64_t positions, const Phase& phase,
                     int64_t first_channel) {
    segments_.clear();
    fresh_rows_.clear();
    if (phase.rows.empty()) return;
    const Slots slots = slots_of(at.back(), positions, phase.rows.front());
    if (slots.live.size() == 0) return;
    const int64_t taps = phase.rows.front().taps;
    const int64_t columns = is_folded() ? plan_.row_taps() : taps;
    const int64_t width = even_piece(columns, kMaxSegmentTaps);
    row_slots_ = is_folded() ? columns : slots.count;
    const int64_t joined = plan_.has_four_rows && !is_folded() ? 4 : 1;  // rows in a segment
    const int64_t rows = round_up(std::ssize(phase.rows), joined);
    pixels_.resize(rows * slots.count);

    const void** table = pixels_.data();
    for (int64_t n = 0; n < rows; ++n) {
      const bool exists = n < std::ssize(phase.rows);
      if (const char* origin = exists ? source_row(at, phase.rows[n], first_channel) : nullptr) {
        list_pixels(table, slots, origin, taps);
      } else if (skips_padding_) {
        continue;
      } else {
        std::fill_n(table, slots.count, padding_.data());
      }
      for (int64_t tap = 0; tap < columns && n % joined == 0; tap += width) {
        const int64_t count = std::min(width, columns - tap);
        segments_.push_back({table + tap, phase.rows[n / joined].first + tap, count,
                             slots.live.begin - tap - count + 1, slots.live.end - tap});
      }
      table += slots.count;
    }
  }

  // What follows this tile in the target, and in the source rows that no line has read yet.
  int list_streams(const Sweep<Acc>& job, int64_t pixel, const Phase& phase) {
    int count = 0;
    const auto add = [&](const char* start, int64_t pixels) {
      streams_[count++] = {start + pixels * pixel_bytes_, pixels * plan_.lanes * element_bytes_,
                           pixels * pixel_bytes_};
    };
    if (element_bytes_ == 1) return 0;  // the target has another type
    for (int64_t n = 0; n < job.lines && prefetches_target_ && phase.at.back() == 0; ++n)
      add(target_ + (pixel + n * row_.target()) * pixel_bytes_, job.positions * row_.target_step());
    const int64_t fresh =
        std::min<int64_t>(job.lines * dims_[2].source_step(), std::ssize(fresh_rows_));
    for (int64_t i = 0; i < fresh && phase.at == Coordinates{}; ++i) {
      add(fresh_rows_.rbegin()[i] + job.at * pixel_bytes_, job.positions * stride_);
    }
    return count;
  }

  static constexpr int64_t kMaxStreams = 6;  // a target and two source rows for each line

  const Sliding& plan_;
  const Dims& dims_;
  const Dim& row_;
  int64_t spacing_;
  int64_t stride_;
  int64_t element_bytes_;
  int64_t pixel_bytes_;
  bool prefetches_target_;
  const char* source_;
  const char* target_;
  Coordinates source_pitches_;  // in pixels
  Coordinates target_pitches_;
  bool skips_padding_;    // since it is zeros
  List<int8_t> padding_;  // the bytes of one pixel
  List<Phase> phases_;
  Phase two_lines_;
  List<const void*> pixels_;
  int64_t row_slots_ = 0;  // in pixels_
  List<Segment> segments_;
  List<const char*> fresh_rows_;
  Stream streams_[kMaxStreams]{};
};

// A job for one block with its `filter`, and its first channel.
template <class Acc>
std::pair<Sweep<Acc>, int64_t> sweep_of(const Sliding& plan, Range vectors, Acc* filter) {
  const int64_t first = plan.first_channel(vectors.begin);
  Sweep<Acc> job{};
  job.filter = filter;
  job.turns = plan.turns();
  job.turn_pitch = plan.turn_pitch();
  job.channels = plan.first_channel(vectors.end - 1) + plan.lanes - first;
  return {job, first};
}

template <class Table>
auto kernels_for(const Table& table, const Call& call, const Sliding& plan) {
  const Bytes bytes = plan.has_four_rows      ? Bytes::kFourRows
                      : call.fill.is_unsigned ? Bytes::kUnsigned
                                              : Bytes::kSigned;
  const int type =
      call.problem.type == DType::kInt8 ? static_cast<int>(bytes) : type_index(call.problem.type);
  return table[type][plan.correlation.dims.back().source_step() - 1];
}

// The lane that ends up with the sum that `lane` holds in this turn.
inline int64_t target_lane(const Sliding& plan, int64_t turn, int64_t lane) {
  return lane - lane % plan.turns() + (lane + turn + 1) % plan.turns();
}

}  // namespace jaxconv::cpu
