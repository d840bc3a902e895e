// Moves tiles between the tensors and their transformed form.
#pragma once

#include <utility>

#include "cpu/algorithms/halo.h"
#include "cpu/algorithms/winograd/plan.h"
#include "cpu/algorithms/winograd/windows.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {

// One of Winograd's matrices, applied along every axis of a tile in turn. For one thread.
template <class Acc>
class TileTransform {
 public:
  TileTransform(const Winograd& plan, const Kernels<Acc>& kernels, Matrix matrix,
                int64_t most_columns)
      : width_(
            std::min(std::max<int64_t>(kStageBytes / plan.points / kLineBytes, kLeastLines) * kLine,
                     round_up(most_columns, kLine))),
        points_(plan.points) {
    const auto [from, to] = kSides[static_cast<int>(matrix)];
    int64_t outer = 1;
    for (int i = 0; i < kAxes; ++i) {
      if (plan.correlation.dims[i].taps() == 1) continue;
      const List<Strand> strands = plan.axis(i).strands();
      for (Stage& earlier : stages_) earlier.inner *= (strands.front().*from).extent;
      // Along a causal axis, the points are the pixels themselves.
      if (matrix == Matrix::kSourceToPoints && plan.tile[i] == 1 && strands.size() == 1) {
        outer *= strands.front().points.extent;
        continue;
      }
      Stage& stage = stages_.emplace_back(Stage{outer, 1, {}});
      for (const Strand& strand : strands) {
        stage.steps.push_back(
            {kernels.transform[static_cast<int>(matrix)][plan.tile[i]][strand.taps], strand.*from,
             strand.*to, strand.adds});
      }
      outer *= (strands.front().*to).extent;
    }
    between_ = AlignedArray<Acc>((std::ssize(stages_) - 1) * points_ * width_);
    between_rows_ = rows_at(between_.data(), (std::ssize(stages_) - 1) * points_, width_);
  }

  static List<const void*> rows_at(const Acc* first, int64_t count, int64_t pitch) {
    List<const void*> rows(count);
    for (int64_t i = 0; i < count; ++i) rows[i] = first + i * pitch;
    return rows;
  }

  // Transforms `columns` of the rows `sources` to rows that are `pitch` apart.
  void operator()(const void* const* sources, Range columns, Acc* target, int64_t pitch,
                  bool is_bfloat16 = false) const {
    for (int64_t done = 0; done < columns.size(); done += width_) {
      for (int64_t i = 0; i < std::ssize(stages_); ++i) {
        const bool last = i + 1 == std::ssize(stages_);
        for (const Step& step : stages_[i].steps) {
          step.kernel({.sources = i == 0 ? sources : between_rows_.data() + (i - 1) * points_,
                       .is_bfloat16 = i == 0 && is_bfloat16,
                       .shift = i == 0 ? columns.begin + done : 0,
                       .target = last ? target + done : between_.data() + i * points_ * width_,
                       .target_pitch = last ? pitch : width_,
                       .outer = stages_[i].outer,
                       .inner = stages_[i].inner,
                       .columns = std::min(width_, columns.size() - done),
                       .inputs = step.inputs,
                       .outputs = step.outputs,
                       .adds = step.adds});
        }
      }
    }
  }

 private:
  static constexpr int64_t kLine = kLineBytes / sizeof(Acc);
  static constexpr int64_t kStageBytes = 10 << 10;  // what lies between two stages stays in L1,
  static constexpr int64_t kLeastLines = 4;  // unless the calls would then cost more than L2 does

  // What each matrix reads and writes.
  static constexpr std::pair<Comb Strand::*, Comb Strand::*> kSides[kMatrices] = {
      {&Strand::source, &Strand::points},
      {&Strand::filter, &Strand::points},
      {&Strand::points, &Strand::target},
      {&Strand::target, &Strand::points},
      {&Strand::points, &Strand::filter}};

  // One strand.
  struct Step {
    void (*kernel)(const Transform<Acc>&);
    Comb inputs;
    Comb outputs;
    bool adds;
  };

  // One axis.
  struct Stage {
    int64_t outer;
    int64_t inner;
    List<Step> steps;
  };

  int64_t width_;
  int64_t points_;
  List<Stage> stages_;
  AlignedArray<Acc> between_;
  List<const void*> between_rows_;
};

// Finds the pixels of a tile in the target, or of its window in the source. For one thread.
class TileFinder {
 public:
  TileFinder(const Winograd& plan, bool in_source)
      : plan_(plan),
        grid_(plan.tile_grid()),
        extents_(plan.each(in_source ? &TiledAxis::window : &TiledAxis::targets)),
        steps_(plan.correlation.dims.each(in_source ? &Dim::source_step : &Dim::target_step)),
        sizes_(plan.correlation.dims.each(in_source ? &Dim::source : &Dim::target)),
        pitches_(row_major_pitches(sizes_, 1)),
        point_pitches_(row_major_pitches(extents_, 1)) {
    for (int i = 0; i < kAxes; ++i) {
      const Dim& dim = plan.correlation.dims[i];
      shifts_[i] = in_source ? dim.least_offset() : 0;
      dilations_[i] = dim.axis.dilation;
      borders_[i] = in_source ? dim.axis.border : Border::kZeros;
    }
    Coordinates strides{};
    for (int i = 0; i < kAxes; ++i) strides[i] = std::min(dilations_[i], sizes_[i]) * pitches_[i];
    offsets_.reserve(points());
    for_each_point(extents_, [&](const Coordinates& at) { offsets_.push_back(dot(at, strides)); });
  }

  int64_t points() const { return volume(extents_); }
  int64_t pixel_step() const { return std::min(dilations_.back(), sizes_.back()); }
  int64_t tile_step() const { return plan_.tile.back() * steps_.back(); }  // on average

  // Of each point past the first, in pixels, for a tile that is whole.
  const List<int64_t>& offsets() const { return offsets_; }

  // Its first pixel if it is whole, which most are, and otherwise -1.
  int64_t whole(int64_t tile) const {
    move_to(tile);
    return cut_axes_ == 0 ? dot(first_, pitches_) : -1;
  }

  // Calls line(point, pixel, count) for each run of pixels along the last axis. It leaves out the
  // zeros, and pixels that only positions beyond the target would read: they might hold a NaN.
  template <class Line>
  void for_each_line(int64_t tile, const Line& line) const {
    move_to(tile);
    const Coordinates first = first_;
    const std::array<Range, kAxes> inside = inside_;
    const std::array<Range, kAxes> read = read_;
    if (std::ranges::any_of(read, [](Range each) { return each.size() <= 0; })) return;
    const auto offset = [&](int i, int64_t n) {
      return pixel_at(first[i] + n * dilations_[i], sizes_[i], borders_[i]) * pitches_[i];
    };
    for (int64_t d = read[1].begin; d < read[1].end; ++d) {
      for (int64_t h = read[2].begin; h < read[2].end; ++h) {
        const int64_t point = d * point_pitches_[1] + h * point_pitches_[2];
        const int64_t pixel = first[0] * pitches_[0] + offset(1, d) + offset(2, h);
        for (int64_t w = read[3].begin, count = 0; w < read[3].end; w += count) {
          count = w == inside[3].begin ? std::max<int64_t>(inside[3].size(), 1) : 1;
          line(point + w, pixel + offset(3, w), count);
        }
      }
    }
  }

  // The outputs of a tile that lie inside the target.
  OutputMask mask_of(int64_t tile) const {
    OutputMask mask = 0;
    for_each_line(tile, [&](int64_t point, int64_t /*pixel*/, int64_t count) {
      mask |= ~OutputMask{0} >> (64 - count) << point;
    });
    return mask;
  }

 private:
  // Usually only the last axis moves.
  void move_to(int64_t tile) const {
    if (tile == tile_) return;
    const bool is_next = tile == tile_ + 1 && ++at_.back() < grid_.back();
    if (!is_next) at_ = unravel(tile, grid_);
    tile_ = tile;
    for (int i = is_next ? kAxes - 1 : 0; i < kAxes; ++i) place(i);
  }

  void place(int i) const {
    const int64_t dilation = dilations_[i];
    const auto steps_over = [&](int64_t gap) {
      return gap <= 0 ? 0 : (dilation == 1 ? gap : ceil_div(gap, dilation));
    };
    const int64_t within = dilation == 1 ? 0 : at_[i] % dilation;
    const int64_t position = (at_[i] - within) * plan_.tile[i] + within;
    const int64_t unused = plan_.tile[i] - steps_over(plan_.correlation.positions[i] - position);
    const int64_t used = extents_[i] - std::max<int64_t>(unused, 0) * steps_[i];
    first_[i] = position * steps_[i] + shifts_[i];
    inside_[i] = {std::min(used, steps_over(-first_[i])),
                  std::min(used, steps_over(sizes_[i] - first_[i]))};
    read_[i] = borders_[i] == Border::kZeros ? inside_[i] : Range{0, used};
    cut_axes_ = (cut_axes_ & ~(1U << i)) | (inside_[i].size() == extents_[i] ? 0 : 1U << i);
  }

  const Winograd& plan_;
  Coordinates grid_;
  Coordinates extents_;
  Coordinates steps_;  // from one position to the next
  Coordinates sizes_;
  Coordinates pitches_;
  Coordinates point_pitches_;
  Coordinates shifts_{};
  Coordinates dilations_{};
  std::array<Border, kAxes> borders_{};
  List<int64_t> offsets_;

  // Of the latest tile.
  mutable int64_t tile_ = -2;
  mutable Coordinates at_{};
  mutable Coordinates first_{};
  mutable std::array<Range, kAxes> inside_;
  mutable std::array<Range, kAxes> read_;
  mutable unsigned cut_axes_ = 0;
};

// x, or in dgrad dy.
inline Operand source_of(const Call& call, const Winograd& plan) {
  const int64_t channels = plan.correlation.groups * plan.correlation.sources;
  return Operand{call.a, call.problem.type, channels}.completed_by(call);
}

// Brings one tap's weights for fprop or dgrad into rows of whole vectors, one for each source.
template <class Acc>
Copy<Acc> filter_copy(const Call& call, const Winograd& plan, int64_t group, int64_t tap,
                      Range sources, Range columns, Acc* target) {
  const Correlation& correlation = plan.correlation;
  const int64_t width = round_up(columns.size(), plan.gemm.lanes);
  return {.source = call.b,
          .type = call.problem.type,
          .first = correlation.filter_offset(tap) + group * correlation.group_pitch +
                   sources.begin * correlation.source_pitch +
                   columns.begin * correlation.target_pitch,
          .row_pitch = correlation.source_pitch,
          .column_pitch = correlation.target_pitch,
          .picks = nullptr,
          .target = target,
          .target_pitch = width,
          .rows = sources.size(),
          .columns = columns.size(),
          .padded_columns = width};
}

// Whether the first transform widens the pixels itself, where they lie.
inline bool reads_bfloat16(const Winograd& plan, DType type, int64_t channels) {
  return type == DType::kBFloat16 && channels % plan.gemm.lanes == 0;
}

// Transforms one group's channels of an operand, a tile at a time. For one thread.
template <class Acc>
class TileReader {
 public:
  TileReader(const Winograd& plan, const Kernels<Acc>& kernels, Matrix matrix,
             const Operand& operand, int64_t group, const Points& layout)
      : kernels_(kernels),
        finder_(plan, matrix == Matrix::kSourceToPoints),
        transform_(plan, kernels, matrix, layout.channels),
        operand_(operand),
        layout_(layout),
        channels_(operand.channels / plan.correlation.groups),
        first_(group * channels_),
        padded_(round_up(channels_, plan.gemm.lanes)),
        is_bfloat16_(reads_bfloat16(plan, operand.type, channels_)),
        in_place_(is_bfloat16_ ||
                  (operand.type == accumulator_of(operand.type) && padded_ == channels_)),
        element_bytes_(bytes_of(operand.type)),
        staged_(((in_place_ ? 0 : finder_.points()) + 1) * padded_),
        rows_(finder_.points()),
        offsets_(finder_.offsets()) {
    for (int64_t& each : offsets_) each *= operand.channels * element_bytes_;
    std::fill_n(staged_.data(), padded_, Acc{0});  // the row that stands for padding
  }

  const TileFinder& finder() const { return finder_; }
  const Operand& operand() const { return operand_; }

  // Points to the channels of each, in whole vectors.
  const void* const* pixels_of(int64_t tile) {
    const int64_t whole = in_place_ ? finder_.whole(tile) : -1;
    // A tile that starts in the front may end beyond it.
    if (whole >= 0 && !operand_.is_in_front(whole)) {
      const int64_t at = operand_.place_of(whole).pixel * operand_.channels + first_;
      const char* first = static_cast<const char*>(operand_.data) + at * element_bytes_;
      std::ranges::transform(offsets_, rows_.begin(), [&](int64_t each) { return first + each; });
      return rows_.data();
    }
    std::ranges::fill(rows_, staged_.data());
    finder_.for_each_line(tile, [&](int64_t point, int64_t pixel, int64_t count) {
      find_line(point, operand_.place_of(pixel), count);
    });
    return rows_.data();
  }

  // Fills the rows of `points` from the first on, and shows each tile's pixels to `inspect`.
  template <class Inspect>
  void read(Range tiles, Acc* points, const Inspect& inspect) {
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile, points += layout_.row_pitch) {
      pixels_of(tile);
      for (int64_t part = 0; part * layout_.channels < channels_; ++part) {
        transform_(rows_.data(), nth_piece(part, layout_.channels, channels_),
                   points + layout_.offset(part, 0), layout_.point_pitch, is_bfloat16_);
      }
      inspect(tile, rows_.data());
    }
  }

  void read(Range tiles, Acc* points) {
    read(tiles, points, [](int64_t /*tile*/, const void* const* /*pixels*/) {});
  }

 private:
  void find_line(int64_t point, Operand::Place place, int64_t count) {
    const int64_t first = place.pixel * operand_.channels + first_;
    const int64_t pitch = finder_.pixel_step() * operand_.channels;
    if (in_place_) {
      const char* line = static_cast<const char*>(place.array) + first * element_bytes_;
      for (int64_t i = 0; i < count; ++i) rows_[point + i] = line + i * pitch * element_bytes_;
      return;
    }
    Acc* line = staged_.data() + (point + 1) * padded_;
    kernels_.copy({.source = place.array,
                   .type = operand_.type,
                   .first = first,
                   .row_pitch = pitch,
                   .column_pitch = 1,
                   .picks = nullptr,
                   .target = line,
                   .target_pitch = padded_,
                   .rows = count,
                   .columns = channels_,
                   .padded_columns = padded_});
    for (int64_t i = 0; i < count; ++i) rows_[point + i] = line + i * padded_;
  }

  const Kernels<Acc>& kernels_;
  TileFinder finder_;
  TileTransform<Acc> transform_;
  Operand operand_;
  Points layout_;
  int64_t channels_;
  int64_t first_;
  int64_t padded_;
  bool is_bfloat16_;
  bool in_place_;
  int64_t element_bytes_;
  AlignedArray<Acc> staged_;
  List<const void*> rows_;
  List<int64_t> offsets_;  // of a whole tile's pixels, in bytes
};

}  // namespace jaxconv::cpu
