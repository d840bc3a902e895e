// The main loop of the implicit GEMM, with one block per tile. An arithmetic class does a warp's
// multiplications, out of its registers.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/gemm_tail.cuh"
#include "cuda/kernels/loader.cuh"
#include "cuda/kernels/shared_tile.cuh"

namespace jaxconv::cuda {

// The compile-time facts of one kernel.
template <class Element, int kTile, Pass kPass>
struct Gemm {
  using T = Element;
  using Acc = Accumulator<T>;
  static constexpr int kRows = kGemmTiles[kTile].rows;
  static constexpr int kColumns = kGemmTiles[kTile].columns;
  static constexpr int kStages = kGemmTiles[kTile].stages;
  static constexpr int kBlockThreads = kGemmTiles[kTile].threads();
  static constexpr int kWarpRows = kRows / kGemmTiles[kTile].warp_rows;
  static constexpr int kWarpColumns = kColumns / kGemmTiles[kTile].warp_columns;
  // Sets the register budget. Without one, ptxas spills to reach an occupancy of its own choice.
  static constexpr bool kFitsFour = kPass != Pass::kWgrad && sizeof(Acc) == 4 &&
                                    kGemmTiles[kTile].engine == Engine::kMma &&
                                    kRows + kColumns <= 128;
  static constexpr int kResidentBlocks =
      kRows * kColumns * sizeof(Acc) > (16 << 10) ? 1 : 3 + kFitsFour;
  using A = SharedTile<T, kRows, kPass != Pass::kWgrad>;
  using B = SharedTile<T, kColumns, kPass == Pass::kDgrad>;
  static_assert(sizeof(Acc) * kRows * kColumns <= sizeof(T) * kStages * (A::kSize + B::kSize),
                "the sums take the place of the stages");

  JAXCONV_DEVICE static int warp_row() {
    return thread_index() / kWarpSize / (kColumns / kWarpColumns) * kWarpRows;
  }
  JAXCONV_DEVICE static int warp_column() {
    return thread_index() / kWarpSize % (kColumns / kWarpColumns) * kWarpColumns;
  }
};

// Sums in shared memory, in rows of kColumns. Runs of 8 are permuted within a row, so that a warp's
// stores spread over the banks.
template <int kColumns>
JAXCONV_DEVICE int sum_index(int row, int column) {
  return row * kColumns + (column ^ (row & 3) << 3);
}

// Leaves the block's sums in shared memory.
template <class G, class Arithmetic, class OperandA, class OperandB>
JAXCONV_DEVICE void multiply_tile(const OperandA& a, const OperandB& b, int row, int column,
                                  int first_depth, int depth) {
  using T = typename G::T;
  constexpr int kDepth = G::A::kDepth;
  constexpr int kStageSize = G::A::kSize + G::B::kSize;
  Loader<typename G::A, G::kBlockThreads, OperandA> a_loader(a, row, first_depth);
  Loader<typename G::B, G::kBlockThreads, OperandB> b_loader(b, column, first_depth);
  Arithmetic arithmetic;
  T* const stages = shared_memory<T>();
  const int steps = (depth + kDepth - 1) / kDepth;

  // The copies run kStages - 1 steps ahead. Every turn commits a group, if only an empty one.
  int filling = 0;
  JAXCONV_NO_UNROLL
  for (int step = 1 - G::kStages; step < steps; ++step) {
    if (step >= 0) {
      wait_for_copies<G::kStages - 2>();
      block_barrier();  // this step has landed, and no warp still reads the last one
    }
    if (step + G::kStages - 1 < steps) {
      a_loader.fill_next(stages + filling * kStageSize);
      b_loader.fill_next(stages + filling * kStageSize + G::A::kSize);
    }
    commit_copies();
    filling = filling + 1 == G::kStages ? 0 : filling + 1;
    if (step >= 0) {
      const T* oldest = stages + filling * kStageSize;
      arithmetic.multiply({oldest}, {oldest + G::A::kSize});
    }
  }

  block_barrier();
  auto* sums = shared_memory<typename G::Acc>();
  arithmetic.for_each_sum(
      [&](int m, int n, auto sum) { sums[sum_index<G::kColumns>(m, n)] = sum; });
  block_barrier();
}

// A thread finishes the same kPack columns of several rows.
template <class G, int kPack, class Work>
JAXCONV_DEVICE void finish_tile(const Work& work) {
  constexpr int kRowPacks = G::kColumns / kPack;
  static_assert(G::kBlockThreads % kRowPacks == 0);
  const int n = thread_index() % kRowPacks * kPack;
  if (!work.has_column(n)) return;
  const auto finish = work.template finisher<kPack>(n);
  const auto* sums = shared_memory<typename G::Acc>();
  JAXCONV_NO_UNROLL
  for (int m = thread_index() / kRowPacks; m < G::kRows; m += G::kBlockThreads / kRowPacks) {
    finish(work.result_index(work.result_line(m), n),
           load<Pack<typename G::Acc, kPack>>(sums + sum_index<G::kColumns>(m, n)));
  }
}

template <class G, class Arithmetic, class Work>
JAXCONV_DEVICE void multiply_tile(const Work& work) {
  multiply_tile<G, Arithmetic>(work.a(), work.b(), work.row(), work.column(), work.first_depth(),
                               work.depth());
}

// Each group's channels are a multiple of kAligned.
template <template <class> class Arithmetic, class T, int kTile, Pass kPass, int kAligned>
struct TailedGemm {
  using G = Gemm<T, kTile, kPass>;
  using Params = GemmParams;
  static constexpr int kBlockThreads = G::kBlockThreads;
  static constexpr int kResidentBlocks = G::kResidentBlocks;

  // A warp takes a band of rows.
  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    constexpr int kChannels = lesser<int>(kAligned, kAccessBytes / sizeof(typename Tail::Head));
    constexpr int kBandRows = G::kRows * kWarpSize / kBlockThreads;
    using Work = GemmWork<T, kTile, kPass>;
    using Band = BandTail<Tail, kChannels, G::kColumns, Work>;
    static_assert(kBandRows <= kWarpSize && kBandRows % Band::kRowsAtOnce == 0);
    const Work work(params, block_index());
    prefetch_tail<Tail, G::kColumns>(arrays, work, 0, G::kRows, kBlockThreads);
    multiply_tile<G, Arithmetic<G>>(work);

    const int row = thread_index() / kWarpSize * kBandRows;
    Band tail(arrays, work, 0);
    tail.start_band(row, kBandRows);
    JAXCONV_NO_UNROLL
    for (int first = 0; first < kBandRows; first += Band::kRowsAtOnce) {
      tail.fetch(first);
      tail.finish(first, [&](int m, int n) { return sums_at<kChannels>(work, row + m, n); });
    }
    tail.template fill_slot<kBlockThreads>(work.slot(), shared_memory<float>(),
                                           [] { block_barrier(); });
  }

 private:
  // The sums of int8 take their bias while they are still exact.
  template <int kChannels, class Work>
  JAXCONV_DEVICE static Pack<float, kChannels> sums_at(const Work& work, int m, int n) {
    using Sums = Pack<typename G::Acc, kChannels>;
    const auto sums = load<Sums>(shared_memory<typename G::Acc>() + sum_index<G::kColumns>(m, n));
    if constexpr (std::is_same_v<T, int8_t>) {
      const Results& results = work.results();
      const auto* const first = static_cast<const int32_t*>(results.epilogue.bias);
      const auto bias = first && work.has_column(n) ? load<Sums>(first + work.channel(n)) : Sums{};
      Pack<float, kChannels> reals;
      JAXCONV_UNROLL
      for (int i = 0; i < kChannels; ++i) reals.at[i] = static_cast<float>(sums.at[i] + bias.at[i]);
      return reals;
    } else {
      return sums;
    }
  }
};

}  // namespace jaxconv::cuda
