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
  static constexpr bool kFitsFour = kRunsTails<T, kTile, kPass> && kRows + kColumns <= 128;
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

// A warp takes a band of rows.
template <class G, class Work>
JAXCONV_DEVICE void finish_with_tail(const Work& work) {
  constexpr int kBandRows = G::kRows * kWarpSize / G::kBlockThreads;
  const int row = thread_index() / kWarpSize * kBandRows;
  BandTail<typename G::T, G::kColumns, Work> tail(work, 0);
  tail.template run<kBandRows>(row, [&](int m, int n) {
    return narrowed<typename G::T>(
        load<Quad>(shared_memory<float>() + sum_index<G::kColumns>(row + m, n)));
  });
  tail.template fill_slot<G::kBlockThreads>(work.slot(), shared_memory<Quad>(),
                                            [] { block_barrier(); });
}

template <template <class> class Arithmetic, class T, int kTile, Pass kPass>
__global__ void __launch_bounds__(Gemm<T, kTile, kPass>::kBlockThreads,
                                  Gemm<T, kTile, kPass>::kResidentBlocks)
    gemm(const __grid_constant__ GemmParams params) {
  using G = Gemm<T, kTile, kPass>;
  if constexpr (Arithmetic<G>::kSupported) {
    const GemmWork<T, kTile, kPass> work(params, block_index());
    if constexpr (kRunsTails<T, kTile, kPass>)
      prefetch_tail<T, G::kColumns>(work, 0, G::kRows, G::kBlockThreads);
    multiply_tile<G, Arithmetic<G>>(work.a(), work.b(), work.row(), work.column(),
                                    work.first_depth(), work.depth());
    if constexpr (kRunsTails<T, kTile, kPass>) {
      if (params.tail.exists) return finish_with_tail<G>(work);
    }
    constexpr int kPack = kResultPack<T, kPass>;
    if (params.geometry.targets.value % kPack == 0) return finish_tile<G, kPack>(work);
    finish_tile<G, 1>(work);
  }
}

template <template <class> class Arithmetic, Engine kEngine>
void launch_gemm(const Job& job) {
  with_gemm_kernel<kEngine>(job, [&]<class T, int kTile, Pass kPass>() {
    launch(kGemmTiles[kTile].algorithm(), gemm<Arithmetic, T, kTile, kPass>, gemm_launch(job),
           gemm_params(job));
  });
}

}  // namespace jaxconv::cuda
