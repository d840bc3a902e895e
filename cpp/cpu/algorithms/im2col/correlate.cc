// dgrad by a matrix product and col2im. See Col2im.
#include <algorithm>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/im2col/plan.h"
#include "cpu/algorithms/im2col/unfolded.h"
#include "cpu/algorithms/row_epilogue.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// The positions whose windows touch these pixels.
Range positions_over(const Axis& axis, Range pixels) {
  const auto first_from = [&](int64_t start) {
    return std::min(axis.output, ceil_div(std::max<int64_t>(start + axis.pad, 0), axis.stride));
  };
  return {first_from(pixels.begin - axis.reach()), first_from(pixels.end)};
}

// The filter as [group][panel][channel of dy][column], where a column is a (tap, channel of x).
template <class Acc>
void pack_filter(const Call& call, const Col2im& plan, const Kernels<Acc>& kernels, Acc* packed,
                 const Pool& pool) {
  const Correlation& forward = plan.forward;
  const int64_t panels = ceil_div(plan.columns(), plan.gemm.panel());
  parallel_for(pool, forward.groups * panels, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t group = item / panels;
      const Range columns = nth_piece(item % panels, plan.gemm.panel(), plan.columns());
      const int64_t width = round_up(columns.size(), plan.gemm.lanes);
      kernels.copy(
          {.source = call.b,
           .type = call.problem.type,
           .first = columns.begin * forward.source_pitch + group * forward.group_pitch,
           .row_pitch = 1,
           .column_pitch = forward.source_pitch,
           .picks = nullptr,
           .target = packed + (group * plan.padded_columns() + columns.begin) * forward.targets,
           .target_pitch = width,
           .rows = forward.targets,
           .columns = columns.size(),
           .padded_columns = width});
    }
  });
}

// One thread's state.
template <class Acc>
class Col2imWorker {
 public:
  Col2imWorker(const Call& call, const Col2im& plan, const Kernels<Acc>& kernels, const Acc* filter)
      : call_(call),
        plan_(plan),
        forward_(plan.forward),
        kernels_(kernels),
        filter_(filter),
        margins_(plan.margins()),
        pitches_(row_major_pitches(plan.halo_extents(), call.problem.inputs())),
        halo_size_(plan.halo_extents()[0] * pitches_[0]),
        dy_pitch_(plan.dy_pitch(sizeof(Acc))),
        unfolded_pitch_(plan.unfolded_pitch(sizeof(Acc))),
        layout_(tap_offsets(), forward_.sources, unfolded_pitch_),
        row_epilogue_(call, kernels, plan.region.back(), call.problem.result_channels()),
        halo_(Use::kHalo, halo_size_),
        dy_(Use::kPanels, plan.unfolded_rows * dy_pitch_),
        unfolded_(Use::kUnfolded, plan.unfolded_rows * unfolded_pitch_) {}

  void run(const Region& region) {
    std::fill_n(halo_.data(), halo_size_ + plan_.gemm.lanes, Acc{0});
    list_windows(region);
    const int64_t count = std::ssize(windows_);
    const int64_t matrices = ceil_div(count, plan_.unfolded_rows);
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      for (int64_t group = 0; group < forward_.groups; ++group) {
        add_unfolded(nth_piece(matrix, plan_.unfolded_rows, count), group);
      }
    }

    const Coordinates pixel_pitches = row_major_pitches(plan_.pixels(), 1);
    const Acc* inside = halo_.data() + dot(margins_, pitches_);
    for_each_row(region.extents, [&](const Coordinates& at) {
      row_epilogue_(inside + dot(at, pitches_),
                    dot(region.origin, pixel_pitches) + dot(at, pixel_pitches),
                    region.extents.back());
    });
  }

 private:
  List<int64_t> tap_offsets() const {
    List<int64_t> offsets;
    for_each_point(forward_.dims.each(&Dim::taps), [&](Coordinates tap) {
      for (int i = 0; i < kAxes; ++i) tap[i] *= forward_.dims[i].axis.dilation;
      offsets.push_back(dot(tap, pitches_));
    });
    if (forward_.flip) std::ranges::reverse(offsets);
    return offsets;
  }

  void list_windows(const Region& region) {
    Region positions{};
    for (int i = 0; i < kAxes; ++i) {
      const Range range = positions_over(forward_.dims[i].axis,
                                         {region.origin[i], region.origin[i] + region.extents[i]});
      positions.origin[i] = range.begin;
      positions.extents[i] = range.size();
    }
    windows_.resize(volume(positions.extents));
    dy_pixels_.resize(windows_.size());
    if (windows_.empty()) return;
    const int64_t width = positions.extents.back();
    const int64_t step = width > 1 ? forward_.dims.back().axis.stride * pitches_.back() : 0;
    int64_t row = 0;
    const Coordinates dy_pitches = row_major_pitches(forward_.positions, 1);
    for_each_row(positions.extents, [&](Coordinates at) {
      Coordinates slot{};
      for (int i = 0; i < kAxes; ++i) {
        const Axis& axis = forward_.dims[i].axis;
        at[i] += positions.origin[i];
        slot[i] = at[i] * axis.stride - axis.pad - region.origin[i] + margins_[i];
      }
      const int64_t window = dot(slot, pitches_);
      const int64_t pixel = dot(at, dy_pitches);
      for (int64_t i = 0; i < width; ++i, ++row) {
        windows_[row] = window + i * step;
        dy_pixels_[row] = pixel + i;
      }
    });
  }

  void add_unfolded(Range rows, int64_t group) const {
    const GemmTile& gemm = plan_.gemm;
    const Acc* filter = filter_ + group * plan_.padded_columns() * forward_.targets;
    for (int64_t first = 0; first < forward_.targets; first += plan_.depth()) {
      const int64_t depth = std::min(plan_.depth(), forward_.targets - first);
      const auto [dy, dy_pitch] = rows_of_dy(rows, group * forward_.targets + first, depth);
      for (int64_t column = 0; column < plan_.columns(); column += gemm.panel()) {
        const int64_t width = std::min(gemm.panel(), plan_.padded_columns() - column);
        gemm.multiply(kernels_,
                      {.a = dy,
                       .a_pitch = dy_pitch,
                       .a_step = 1,
                       .b = filter + column * forward_.targets + first * width,
                       .b_pitch = width,
                       .c = unfolded_.data() + column,
                       .c_pitch = unfolded_pitch_,
                       .depth = depth,
                       .tiles = 0,
                       .resume = first > 0},
                      rows.size(), width);
      }
    }
    kernels_.col2im(layout_.windows(halo_.data() + group * forward_.sources,
                                    std::span(windows_).subspan(rows.begin, rows.size()),
                                    unfolded_.data()));
  }

  // The first row and the pitch: in dy itself if the rows are evenly spaced there, else in a copy.
  std::pair<const Acc*, int64_t> rows_of_dy(Range rows, int64_t first_channel,
                                            int64_t channels) const {
    const int64_t pitch = call_.problem.outputs();
    const int64_t pixel = dy_pixels_[rows.begin];
    if (call_.problem.type == accumulator_of(call_.problem.type) &&
        dy_pixels_[rows.end - 1] == pixel + rows.size() - 1) {
      const Acc* first = static_cast<const Acc*>(call_.a) + pixel * pitch + first_channel;
      for (int64_t row = rows.size(); row < 2 * rows.size();
           ++row) {  // the next matrix's, as a rule
        for (int64_t at = 0; at < channels; at += kLineBytes / sizeof(Acc))
          __builtin_prefetch(first + row * pitch + at);
      }
      return {first, pitch};
    }
    for (int64_t row = rows.begin, end = row; row < rows.end; row = end) {
      while (end < rows.end && dy_pixels_[end] - dy_pixels_[row] == end - row) ++end;
      kernels_.copy({.source = call_.a,
                     .type = call_.problem.type,
                     .first = dy_pixels_[row] * pitch + first_channel,
                     .row_pitch = pitch,
                     .column_pitch = 1,
                     .picks = nullptr,
                     .target = dy_.data() + (row - rows.begin) * dy_pitch_,
                     .target_pitch = dy_pitch_,
                     .rows = end - row,
                     .columns = channels,
                     .padded_columns = channels});
    }
    return {dy_.data(), dy_pitch_};
  }

  const Call& call_;
  const Col2im& plan_;
  const Correlation& forward_;
  const Kernels<Acc>& kernels_;
  const Acc* filter_;
  Coordinates margins_;
  Coordinates pitches_;  // of the halo
  int64_t halo_size_;
  int64_t dy_pitch_;
  int64_t unfolded_pitch_;
  UnfoldedLayout layout_;
  RowEpilogue<Acc> row_epilogue_;
  Scratch<Acc> halo_;
  Scratch<Acc> dy_;
  Scratch<Acc> unfolded_;
  List<int64_t> windows_;  // offsets in the halo
  List<int64_t> dy_pixels_;
};

}  // namespace

template <class Acc>
void correlate(const Call& call, const Col2im& plan, const Kernels<Acc>& kernels,
               const Pool& pool) {
  const Scratch<Acc> filter(Use::kShared, plan.padded_columns() * call.problem.outputs());
  pack_filter(call, plan, kernels, filter.data(), pool.for_copying(call.problem.w_size()));
  share_out(pool, plan.regions(), [&](const Share& share) {
    Col2imWorker<Acc> worker(call, plan, kernels, filter.data());
    share.for_each(
        [&](int64_t region) { worker.run(nth_region(region, plan.region, plan.pixels())); });
  });
}

template void correlate(const Call&, const Col2im&, const Kernels<float>&, const Pool&);
template void correlate(const Call&, const Col2im&, const Kernels<double>&, const Pool&);
template void correlate(const Call&, const Col2im&, const Kernels<int32_t>&, const Pool&);

}  // namespace jaxconv::cpu
