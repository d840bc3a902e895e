// wgrad of depthwise layers, narrow groups and filters with few channels. A thread keeps the sums
// of one unit and kSlidingTaps taps of a row in registers, over all the strips of one split.
#include <ptx.cuh>

#include "cuda/algorithms/algorithms.h"
#include "cuda/algorithms/depthwise/strips.cuh"
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/tables.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {
namespace {

struct GradientParams {
  const void* x;
  const void* dy;
  Results results;
  Geometry geometry;
  Divisor replicas;
  // Threads, the fastest-varying first: those of a block read the same pixels, and find them in L1.
  Divisor inner_units;
  Divisor source_units;
  Divisor tap_runs;
  Divisor outer_units;
  Divisor strips;  // per row
  int all_strips;
  // Split n takes split_strips strips, strip_step apart, from strip n * split_step.
  int split_strips;
  int split_step;
  int strip_step;
  int first_split;
  int splits;
};

template <class U>
class Gradient {
 public:
  using T = typename U::T;

  // `j` is the first of its taps, and `source` counts within the target's group.
  JAXCONV_DEVICE Gradient(const GradientParams& params, int64_t replica, int source, int target,
                          int j0, int j1, int j2)
      : params_(params),
        geometry_(params.geometry),
        phase_(geometry_),
        source_(source),
        target_(target),
        j_{j0, j1, j2} {
    int group = target;
    geometry_.targets.pop(group);
    x_ = static_cast<const T*>(params.x) + replica * geometry_.source_size +
         group * geometry_.sources.value + source;
    dy_ = static_cast<const T*>(params.dy) + replica * geometry_.target_size + target;
  }

  JAXCONV_DEVICE void add_strip(int index) {
    const Slide& axis = geometry_.axes[kRowAxis];
    Position position;
    position.at[kRowAxis] = params_.strips.pop(index) * kStrip;
    const int dy_pixel = index * axis.target + position.at[kRowAxis];
    position.at[1] = geometry_.axes[1].positions.pop(index);
    position.at[0] = geometry_.axes[0].positions.pop(index);
    position.sample = index;
    const int x_pixel = source_row(geometry_, phase_, position, j_[0], j_[1]);
    if (x_pixel < 0) return;

    const int length = axis.target - position.at[kRowAxis];
    typename U::Targets dy[kStrip];
    JAXCONV_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      dy[i] = load_pack<U::kTargets>(nth_line(dy_, dy_pixel + i, geometry_.target_channels),
                                     i < length);
    }
    const auto add = [&](int i, int t, const typename U::Sources& x) {
      if (i >= length) return;  // x may hold a NaN there, which a zero would not cancel
      JAXCONV_UNROLL
      for (int r = 0; r < U::kWeightRows; ++r) {
        JAXCONV_UNROLL
        for (int n = 0; n < U::kTargets; ++n)
          sums_[t][r].at[n] += x.at[U::source_of(r, n)] * dy[i].at[n];
      }
    };

    const T* row = nth_line(x_, x_pixel, geometry_.source_channels);
    const int first =
        position.at[kRowAxis] * axis.source_step + phase_.offset(kRowAxis, j_[kRowAxis]);
    if (slides(axis)) return for_each_pair<U, kSlidingTaps>(geometry_, row, first, add);
    JAXCONV_UNROLL
    for (int t = 0; t < kSlidingTaps; ++t) {
      if (j_[kRowAxis] + t >= axis.kernel) return;
      for_each_pair<U, 1>(geometry_, row, first + t * axis.offset_step,
                          [&](int i, int, const typename U::Sources& x) { add(i, t, x); });
    }
  }

  JAXCONV_DEVICE void finish(int64_t filter) {
    const Slide& axis = geometry_.axes[kRowAxis];
    JAXCONV_UNROLL
    for (int t = 0; t < kSlidingTaps; ++t) {
      if (j_[kRowAxis] + t >= axis.kernel) return;
      const int64_t row =
          (phase_.filter_tap(j_) + t * axis.tap_step) * geometry_.sources.value + source_;
      int64_t indices[U::kWeightRows];
      JAXCONV_UNROLL
      for (int r = 0; r < U::kWeightRows; ++r)
        indices[r] =
            filter * geometry_.filter_size + (row + r) * geometry_.filter_columns + target_;
      GradientFinisher<T, U::kTargets>(params_.results)(indices, sums_[t]);
    }
  }

 private:
  const GradientParams& params_;
  const Geometry& geometry_;
  Phase phase_;
  int source_;
  int target_;
  int j_[kTunedRank];
  const T* x_;
  const T* dy_;
  typename U::Weights sums_[kSlidingTaps] = {};
};

template <class U>
__global__ void __launch_bounds__(kThreads, 2)
    sum_strip_products(const __grid_constant__ GradientParams params) {
  const Geometry& geometry = params.geometry;
  int block = block_index();
  const int replica = params.replicas.pop(block);
  int item = block * kThreads + thread_index();
  const int inner_unit = params.inner_units.pop(item);
  const int source = params.source_units.pop(item) * U::kWeightRows;
  const int j2 = params.tap_runs.pop(item) * kSlidingTaps;
  const int j1 = geometry.axes[1].taps[0].count.pop(item);
  const int j0 = geometry.axes[0].taps[0].count.pop(item);
  const int unit = params.outer_units.pop(item) * params.inner_units.value + inner_unit;
  const int64_t split = item;
  if (split >= params.splits) return;

  Gradient<U> gradient(params, replica, source, unit * U::kTargets, j0, j1, j2);
  const int64_t begin = (params.first_split + split) * params.split_step;
  const int64_t end =
      lesser<int64_t>(begin + int64_t{params.split_strips} * params.strip_step, params.all_strips);
  JAXCONV_NO_UNROLL
  for (int64_t strip = begin; strip < end; strip += params.strip_step)
    gradient.add_strip(static_cast<int>(strip));
  gradient.finish(split * params.replicas.value + replica);
}

}  // namespace

void depthwise_wgrad(const Job& job) {
  const Call& call = job.call;
  const Plan& plan = job.plan;
  const Geometry geometry(call.problem, TapOrder::kByOffset);
  const Unit& unit = kUnits[plan.shape];
  const Slide& row = geometry.axes[kRowAxis];
  const int64_t units = geometry.target_channels / unit.targets;
  const Divisor strips(ceil_div(row.target, kStrip));
  const int all_strips = geometry.positions / row.target * strips.value;
  const auto split_strips = static_cast<int>(ceil_div(all_strips, job.all_splits()));
  const bool is_narrow = is_narrow_pixel(geometry.source_channels, bytes_of(call.problem.type));
  const GradientParams params{
      .x = call.a,
      .dy = call.b,
      .results = Results(call),
      .geometry = geometry,
      .replicas = Divisor(call.problem.replicas),
      .inner_units = Divisor(neighbouring_units(units)),
      .source_units = Divisor(unit.diagonal ? 1 : geometry.sources.value / unit.sources),
      .tap_runs = Divisor(ceil_div(row.kernel, kSlidingTaps)),
      .outer_units = Divisor(units / neighbouring_units(units)),
      .strips = strips,
      .all_strips = all_strips,
      .split_strips = split_strips,
      .split_step = is_narrow ? 1 : split_strips,
      .strip_step = is_narrow ? job.all_splits() : 1,
      .first_split = job.first_split(),
      .splits = static_cast<int>(plan.splits.count)};
  with_type_and_row<std::size(kUnits)>(call.problem.type, plan.shape, [&]<class T, int kUnit>() {
    if constexpr (kUnits[kUnit].takes(sizeof(T))) {
      launch("depthwise wgrad", sum_strip_products<UnitOf<T, kUnit>>,
             {plan.blocks, kThreads, 0, job.stream}, params);
    }
  });
}

}  // namespace jaxconv::cuda
