#include <ptx.cuh>

#include "cuda/algorithms/algorithms.h"
#include "cuda/algorithms/depthwise/strips_sum.cuh"
#include "cuda/kernels/tables.h"

namespace jaxconv::cuda {
namespace {

template <class U>
__global__ void __launch_bounds__(kThreads, 2)
    sum_strips(const __grid_constant__ StripParams params) {
  const Geometry& geometry = params.geometry;
  int block = block_index();
  const Phase phase(geometry, params.phases.pop(block));
  int item = params.replica_blocks.pop(block) * kThreads + thread_index();

  // After the channels, threads run down a column, so that a block's rows share their loads. With
  // narrow pixels they run along the row first.
  Position position;
  const int inner_unit = params.inner_units.pop(item);
  position.at[kRowAxis] = params.inner_strips.pop(item) * kStrip;
  position.at[1] = geometry.axes[1].positions.pop(item);
  position.at[kRowAxis] += params.outer_strips.pop(item) * kStrip;
  const int unit = params.outer_units.pop(item) * params.inner_units.value + inner_unit;
  position.at[0] = geometry.axes[0].positions.pop(item);
  position.sample = item;
  if (position.sample >= geometry.batch) return;

  Strip<U> strip(params, phase, block, unit * U::kTargets);
  strip.sum(position);
  strip.finish(position);
}

}  // namespace

void depthwise(const Job& job) {
  const Call& call = job.call;
  const Plan& plan = job.plan;
  const Geometry geometry(call.problem, TapOrder::kByOffset);
  const int64_t units = geometry.target_channels / kUnits[plan.shape].targets;
  const int64_t strips = ceil_div(geometry.axes[kRowAxis].positions.value, kStrip);
  const bool is_narrow = is_narrow_pixel(geometry.source_channels, bytes_of(call.problem.type));
  const StripParams params{
      .source = call.a,
      .w = call.b,
      .results = Results(call),
      .geometry = geometry,
      .transposed = call.problem.pass == Pass::kDgrad,
      .phases = Divisor(geometry.phases),
      .replica_blocks = Divisor(plan.blocks / geometry.phases / call.problem.replicas),
      .inner_units = Divisor(neighbouring_units(units)),
      .outer_units = Divisor(units / neighbouring_units(units)),
      .inner_strips = Divisor(is_narrow ? strips : 1),
      .outer_strips = Divisor(is_narrow ? 1 : strips),
      .slabs = Slabs(round_up(geometry.target_channels, kQuad), kQuad),
      .slots = Divisor(plan.slots)};
  const Launch shape{plan.blocks, kThreads, plan.shared_bytes, job.stream};
  if (job.tail) return launch_generated(job, shape, params);
  with_type_and_row<std::size(kUnits)>(call.problem.type, plan.shape, [&]<class T, int kUnit>() {
    if constexpr (kUnits[kUnit].takes(sizeof(T)))
      launch("depthwise", sum_strips<UnitOf<T, kUnit>>, shape, params);
  });
}

}  // namespace jaxconv::cuda
