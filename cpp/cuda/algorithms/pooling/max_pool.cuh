// Max pooling's gradient, as the dgrad of a depthwise layer whose filter picks one tap per window.
// A first kernel notes each window's winner in a byte, and a second gathers dy and runs the tail.
#pragma once

#include <cmath>
#include <ptx.cuh>

#include "cuda/kernels/phase.cuh"
#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {

struct UnpoolParams {
  const void* dy;
  uint32_t* winners;  // a tap for each channel of a quad
  Geometry geometry;  // For the first kernel it is that of fprop, with the samples in its batch.
  Divisor quads;
  Divisor batch;  // of one sample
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
struct Unpool {
  using Params = UnpoolParams;
  static constexpr int kBlockThreads = kThreads;
  static constexpr int kResidentBlocks = 2;

  // `Pooled` is a tail whose one sum is of x, which it may compute so that nothing has to store it.
  template <class Pooled>
  JAXCONV_DEVICE static void prepare(const Params& params, const TailParams& arrays) {
    const Geometry& geometry = params.geometry;
    const int index = block_index() * kThreads + thread_index();
    int window = index;
    const int channel = params.quads.pop(window) * kQuad;
    if (window >= geometry.positions) return;
    Position position = nth_position(geometry, window);
    int sample = position.sample;
    position.sample = params.batch.pop(sample);
    const TailRunner<Pooled, kQuad, 1> fresh(arrays, sample, channel);

    Quad held{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    uint32_t taps[kQuad] = {};
    for_each_tap(geometry, Phase(geometry), position, [&](int tap, int pixel) {
      auto runner = fresh;
      runner.fetch([&](int) { return pixel; });
      runner.finish([](int) { return Quad{}; });
      JAXCONV_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        const float next = pixel >= 0 ? runner.total(0).at[i] : -INFINITY;
        if (held.at[i] >= next) continue;
        held.at[i] = next;
        taps[i] = tap;
      }
    });
    params.winners[index] = taps[0] | taps[1] << 8U | taps[2] << 16U | taps[3] << 24U;
  }

  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    constexpr int kRows = 2;
    const Geometry& geometry = params.geometry;
    int sample = block_index();
    const SlabThread<kQuad> thread(arrays, params.slabs, sample);
    const int slot = params.slots.pop(sample);
    int chunk = slot;
    const Phase phase(geometry, params.phases.pop(chunk));
    const int channel = thread.channel();

    TailRunner<Tail, kQuad, kRows> runner(arrays, sample, channel);
    JAXCONV_NO_UNROLL
    for (int first = 0; channel >= 0 && first < kPoolRows; first += kRows) {
      Position positions[kRows];
      runner.fetch([&](int r) {
        const int row = chunk * kPoolRows + first + r;
        positions[r] = nth_position(geometry, row * params.slabs.sharers + thread.sharer());
        return phase.target_pixel(positions[r]);
      });
      runner.finish([&](int r) { return gathered(params, phase, positions[r], sample, channel); });
    }
    thread.finish(runner, sample, slot);
  }

 private:
  JAXCONV_DEVICE static Quad gathered(const Params& params, const Phase& phase,
                                      const Position& position, int64_t sample, int channel) {
    const Geometry& geometry = params.geometry;
    Quad sums{};
    if (position.sample >= geometry.batch) return sums;
    for_each_tap(geometry, phase, position, [&](int tap, int window) {
      if (window < 0) return;
      const int64_t index =
          sample * geometry.source_size + int64_t{window} * geometry.source_channels + channel;
      const uint32_t misses = params.winners[index / kQuad] ^ tap * 0x01010101U;
      const Quad dy = load_pack<kQuad>(static_cast<const T*>(params.dy) + index);
      JAXCONV_UNROLL
      for (unsigned k = 0; k < kQuad; ++k) sums.at[k] += misses & 0xffU << 8 * k ? 0 : dy.at[k];
    });
    return sums;
  }
};

}  // namespace jaxconv::cuda
