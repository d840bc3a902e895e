// What the planner, the launchers and the kernels share about a tail. See kernels/tail.cuh.
#pragma once

#include "cuda/planning/geometry.h"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

inline constexpr int64_t kWorkspaceAlignment = 256;
inline constexpr int kMaxTailArrays = 32;
inline constexpr const char* kNeedsQuads = "its tail needs groups of a multiple of 4 channels";

inline constexpr const char* kNeedsRows =
    "its tail needs a tile that has all of a pixel's channels";

struct TailArray {
  void* data;
  int64_t sample_pitch;  // in elements, and zero if the samples share it
};

struct TailParams {
  // Its operands, and then its images of results. The first place stands for the head's result,
  // which is never in memory. Max pooling's gradient has x there.
  TailArray arrays[kMaxTailArrays];
  float* partials;  // [slot][sample][sum][channel]
  int samples;
  int channels;
};

// The most neighbouring channels, up to `most`, that stay aligned in pixels of that many.
constexpr int aligned_channels(int64_t channels, int most) {
  return static_cast<int>(lesser<int64_t>(channels & -channels, most));
}

// Cuts the channels into even slabs of units, each of `width` channels. A block takes one slab, and
// has a team of threads for each `sharer`.
struct Slabs {
  static constexpr int kMostChannels = 64;  // which fill a line of the cache

  Slabs(int64_t channels, int width, int threads = kThreads)
      : count(ceil_div(channels, kMostChannels)),
        units(ceil_div(channels / width, count.value)),
        sharers(threads / units.value),
        threads(threads) {}

  Divisor count;
  Divisor units;
  int sharers;
  int threads;
};

// Of the workspace, for one slot's partial sums.
inline int64_t slot_bytes(const Problem& problem) {
  return problem.replicas * problem.tail_sums * problem.result_channels() * 4;
}

// Of shared memory, for the totals of so many threads.
inline int64_t totals_bytes(const Problem& problem, int64_t threads, int width = kQuad) {
  return problem.tail_sums * threads * width * 4;
}

}  // namespace jaxconv::cuda
