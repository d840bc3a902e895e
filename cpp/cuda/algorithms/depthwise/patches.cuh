// fprop and dgrad of a depthwise layer, compiled for its filter. See patch_layout.h.
//
// A thread goes down its window a row at a time. Each pixel is loaded and widened once, and adds to
// every result of the patch that it meets.
#pragma once

#include <ptx.cuh>

#include "cuda/algorithms/depthwise/patch_layout.h"
#include "cuda/kernels/phase.cuh"
#include "cuda/kernels/tail.cuh"

namespace jaxconv::cuda {

struct PatchParams {
  const void* source;
  const void* w;
  int64_t source_size;  // of a replica
  int64_t filter_size;  // zero if the replicas share it
  bool reverses_taps;
  PatchLayout layout;
  Divisor slots;
};

template <int kTaps, int kDilation, int kUp, int kDown, int kResidue, int kSize>
struct UnrolledAxis {
  JAXCONV_DEVICE static constexpr PatchAxis get() {
    return {kTaps, kDilation, kUp, kDown, kResidue, kSize};
  }
};

template <class T, int kChannels, class Rows, class Columns>
class Patches {
  static constexpr int kTaps = Rows::get().taps * Columns::get().taps;
  static constexpr int kHeight = Rows::get().size;
  static constexpr int kWidth = Columns::get().size;
  static constexpr int kWindowRows = Rows::get().window();
  static constexpr int kWindowColumns = Columns::get().window();
  static constexpr int kRowsAhead = kTaps <= 9 ? 3 : 1;  // whose loads are in flight
  using Values = Pack<float, kChannels>;
  using Raw = Stored<T, kChannels>;

 public:
  using Params = PatchParams;
  static constexpr int kBlockThreads = kPatchThreads;
  static constexpr int kResidentBlocks = kTaps * kChannels <= 64 ? 3 : 2;

  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    const PatchLayout& layout = params.layout;
    int replica = block_index();
    const SlabThread<kChannels> thread(arrays, layout.slabs, replica);
    const int slot = params.slots.pop(replica);
    const int channel = greater(thread.channel(), 0);

    Values weights[kTaps];
    const T* const w = static_cast<const T*>(params.w) + replica * params.filter_size + channel;
    JAXCONV_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      weights[t] = load_pack<kChannels>(
          nth_line(w, params.reverses_taps ? kTaps - 1 - t : t, arrays.channels));
    }

    const T* const source =
        static_cast<const T*>(params.source) + replica * params.source_size + channel;
    const unsigned end = thread.channel() >= 0 ? layout.patches : 0;
    TailRunner<Tail, kChannels, kWidth> runner(arrays, replica, channel);
    JAXCONV_NO_UNROLL
    for (unsigned patch = slot * layout.slabs.sharers + thread.sharer(); patch < end;
         patch += params.slots.value * layout.slabs.sharers) {
      sum_patch(layout, static_cast<int>(patch), source, arrays.channels, weights, runner);
    }
    thread.finish(runner, replica, slot);
  }

 private:
  template <class Runner>
  JAXCONV_DEVICE static void sum_patch(const PatchLayout& layout, int patch, const T* source,
                                       int channels, const Values (&weights)[kTaps],
                                       Runner& runner) {
    constexpr PatchAxis kRows = Rows::get();
    constexpr PatchAxis kColumns = Columns::get();
    const PatchGrid(&grids)[2] = layout.grids;
    const int across = grids[1].patches.pop(patch);
    const int down = grids[0].patches.pop(patch);
    const int top = down * (kHeight * kRows.up / kRows.down) + grids[0].origin;
    const int left = across * (kWidth * kColumns.up / kColumns.down) + grids[1].origin;

    // Pixels are counted modulo 2^32, which is right wherever the coordinates are inside.
    const unsigned corner =
        (static_cast<unsigned>(patch) * grids[0].source + top) * grids[1].source + left;
    Raw window[kWindowRows][kWindowColumns] = {};
    const auto load_row = [&](int r) {
      const bool exists = within(top + r, grids[0].source);
      const unsigned first = corner + static_cast<unsigned>(r) * grids[1].source;
      const T* const row = nth_line(source, static_cast<int>(first), channels);
      JAXCONV_UNROLL
      for (int u = 0; u < kWindowColumns; ++u) {
        if (!kRows.reads(r) || !kColumns.reads(u)) continue;
        load_if(exists & within(left + u, grids[1].source), window[r][u],
                nth_line(row, u, channels));
      }
    };
    const auto fetch_row = [&](int j) {
      const int row = down * kHeight + j;
      const int length = row < grids[0].target ? grids[1].target - across * kWidth : 0;
      const unsigned first =
          (static_cast<unsigned>(patch) * grids[0].target + row) * grids[1].target +
          across * kWidth;
      runner.fetch([&](int i) { return Line(static_cast<int>(first + i), i < length); });
    };

    Values sums[kHeight][kWidth] = {};
    JAXCONV_UNROLL
    for (int r = 0; r < lesser(kRowsAhead, kWindowRows); ++r) load_row(r);
    fetch_row(0);
    JAXCONV_UNROLL
    for (int r = 0; r < kWindowRows; ++r) {
      if (r + kRowsAhead < kWindowRows) load_row(r + kRowsAhead);
      add_row(r, window[r], weights, sums);
      JAXCONV_UNROLL
      for (int j = 0; j < kHeight; ++j) {
        if (kRows.last_pixel(j) != r) continue;
        runner.finish([&](int i) { return sums[j][i]; });
        if (j + 1 < kHeight) fetch_row(j + 1);
      }
    }
  }

  JAXCONV_DEVICE static void add_row(int r, const Raw (&row)[kWindowColumns],
                                     const Values (&weights)[kTaps],
                                     Values (&sums)[kHeight][kWidth]) {
    constexpr PatchAxis kRows = Rows::get();
    constexpr PatchAxis kColumns = Columns::get();
    JAXCONV_UNROLL
    for (int u = 0; u < kWindowColumns; ++u) {
      const Values pixel = widened<T, kChannels>(row[u]);
      JAXCONV_UNROLL
      for (int result = 0; result < kHeight * kWidth; ++result) {
        const int j = result / kWidth;
        const int i = result % kWidth;
        if (kRows.tap(j, r) < 0 || kColumns.tap(i, u) < 0) continue;
        const Values& weight = weights[kRows.tap(j, r) * kColumns.taps + kColumns.tap(i, u)];
        JAXCONV_UNROLL
        for (int c = 0; c < kChannels; ++c) sums[j][i].at[c] += pixel.at[c] * weight.at[c];
      }
    }
  }
};

}  // namespace jaxconv::cuda
