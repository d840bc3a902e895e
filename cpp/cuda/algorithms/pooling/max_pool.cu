#include <cmath>
#include <ptx.cuh>

#include "cuda/algorithms/pooling/max_pool.h"
#include "cuda/kernels/phase.cuh"
#include "cuda/kernels/tables.h"
#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {
namespace {

struct WinnerParams {
  const void* x;
  uint32_t* winners;  // a tap for each channel of a quad
  Geometry geometry;  // of fprop, with the replicas in its batch
  Divisor quads;
  TailParams tail;
};

struct SpreadParams {
  const void* dy;
  const uint32_t* winners;
  TailParams tail;
  Geometry geometry;
  Slabs slabs;
  Divisor slots;
  Divisor phases;
};

// Calls visit(tap, pixel) in row-major order. In the source's padding, the pixel is negative.
template <class Visit>
JAXCONV_DEVICE void for_each_tap(const Geometry& geometry, const Phase& phase,
                                 const Position& position, const Visit& visit) {
  const auto step = [&](int axis, int j, int outer) {
    const Slide& slide = geometry.axes[axis];
    const int at = position.at[axis] * slide.source_step + phase.offset(axis, j);
    return outer >= 0 && within(at, slide.source) ? outer * slide.source + at : -1;
  };
  JAXCONV_NO_UNROLL
  for (int j0 = 0; j0 < phase.taps(0).value; ++j0) {
    JAXCONV_NO_UNROLL
    for (int j1 = 0; j1 < phase.taps(1).value; ++j1) {
      const int row = step(1, j1, step(0, j0, position.sample));
      JAXCONV_UNROLL_TWICE
      for (int j2 = 0; j2 < phase.taps(2).value; ++j2)
        visit(phase.filter_tap({j0, j1, j2}), step(2, j2, row));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) pick_taps(const __grid_constant__ WinnerParams params) {
  const Geometry& geometry = params.geometry;
  const int index = block_index() * kThreads + thread_index();
  int window = index;
  const int channel = params.quads.pop(window) * kQuad;
  if (window >= geometry.positions) return;
  const T* x = static_cast<const T*>(params.x) + channel;
  const Position position = nth_position(geometry, window);
  const bool rectifies = params.tail.tail.rectifies;
  const TailRunner<T> runner(params.tail, params.tail.replicas > 1 ? position.sample : 0,
                             rectifies ? channel : -1);

  Quad held{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  uint32_t taps[kQuad] = {};
  for_each_tap(geometry, Phase(geometry), position, [&](int tap, int pixel) {
    Quad values = load_pack<kQuad>(nth_line(x, pixel, geometry.source_channels), pixel >= 0);
    if (rectifies) {
      values = widened<T, kQuad>(narrowed<T>(runner.normalised(values)));
      JAXCONV_UNROLL
      for (float& each : values.at) each = activate(Activation::kRelu, each);
    }
    JAXCONV_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      const float next = pixel >= 0 ? values.at[i] : -INFINITY;
      if (held.at[i] >= next) continue;
      held.at[i] = next;
      taps[i] = tap;
    }
  });
  params.winners[index] = taps[0] | taps[1] << 8U | taps[2] << 16U | taps[3] << 24U;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    spread_gradient(const __grid_constant__ SpreadParams params) {
  const Geometry& geometry = params.geometry;
  int replica = block_index();
  const SlabThread thread(params.tail, params.slabs, replica);
  const int slot = params.slots.pop(replica);
  int chunk = slot;
  const Phase phase(geometry, params.phases.pop(chunk));
  const int channel = thread.channel();
  const auto position_of = [&](int i) {
    return nth_position(geometry, (chunk * kPoolRows + i) * params.slabs.sharers + thread.sharer());
  };

  const auto gather = [&](int i) {
    const Position position = position_of(i);
    Quad sums{};
    if (position.sample >= geometry.batch) return narrowed<T>(sums);
    for_each_tap(geometry, phase, position, [&](int tap, int window) {
      if (window < 0) return;
      const int64_t index =
          replica * geometry.source_size + int64_t{window} * geometry.source_channels + channel;
      const uint32_t misses = params.winners[index / kQuad] ^ tap * 0x01010101U;
      const Quad dy = load_pack<kQuad>(static_cast<const T*>(params.dy) + index);
      JAXCONV_UNROLL
      for (unsigned k = 0; k < kQuad; ++k) sums.at[k] += misses & 0xffU << 8 * k ? 0 : dy.at[k];
    });
    return narrowed<T>(sums);
  };
  TailRunner<T> runner(params.tail, replica, channel);
  if (channel >= 0)
    runner.run_any(kPoolRows, [&](int i) { return phase.target_pixel(position_of(i)); }, gather);
  thread.finish(runner, replica, slot);
}

}  // namespace

void max_pool_gradient(const Job& job) {
  const Problem& problem = job.call.problem;
  Problem pooling = problem;
  pooling.pass = Pass::kFprop;
  pooling.batch *= problem.replicas;
  auto* const winners = static_cast<uint32_t*>(job.workspace);
  const WinnerParams picking{job.tail.rectifies ? job.tail.input : job.call.b, winners,
                             Geometry(pooling, TapOrder::kAsStored),
                             Divisor(problem.groups / kQuad), TailParams(job)};
  const Geometry geometry(problem, TapOrder::kAsStored);
  const SpreadParams spreading{job.call.a,
                               winners,
                               TailParams(job),
                               geometry,
                               Slabs(problem.groups),
                               Divisor(job.plan.slots),
                               Divisor(geometry.phases)};
  with_short_float(problem.type, [&]<class T>() {
    launch("finding the maxima", pick_taps<T>,
           {ceil_div(pooling.y_size() / kQuad, kThreads), kThreads, 0, job.stream}, picking);
    launch("max pooling's gradient", spread_gradient<T>,
           {job.plan.blocks, kThreads, job.plan.shared_bytes, job.stream}, spreading);
  });
}

}  // namespace jaxconv::cuda
