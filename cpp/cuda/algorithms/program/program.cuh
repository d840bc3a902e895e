// A tail with no head: one pass over arrays that are all in memory.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {

struct LoneTailParams {
  Slabs slabs;
  Divisor slots;
  int pixels;  // of a sample
};

template <int kChannels>
struct LoneTail {
  using Params = LoneTailParams;
  static constexpr int kBlockThreads = kThreads;
  static constexpr int kResidentBlocks = 2;

  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    int sample = block_index();
    const SlabThread<kChannels> thread(arrays, params.slabs, sample);
    const int slot = params.slots.pop(sample);
    const int sharers = params.slabs.sharers;
    const int64_t end = thread.channel() >= 0 ? params.pixels : 0;

    TailRunner<Tail, kChannels, kProgramRows> runner(arrays, sample, thread.channel());
    JAXCONV_NO_UNROLL
    for (int64_t first = int64_t{slot} * kProgramRows * sharers + thread.sharer(); first < end;
         first += int64_t{params.slots.value} * kProgramRows * sharers) {
      runner.fetch(
          [&](int r) { return Line(narrow(first + r * sharers), first + r * sharers < end); });
      runner.finish([](int) { return Pack<float, kChannels>{}; });
    }
    thread.finish(runner, sample, slot);
  }
};

}  // namespace jaxconv::cuda
