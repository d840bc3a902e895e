// The implicit GEMM of all three passes. An engine does a warp's arithmetic, and operands.cuh
// supplies the matrices:
//
//            rows             columns           depth
//   fprop    positions        output channels   taps * input channels
//   dgrad    positions        input channels    taps of the phase * output channels
//   wgrad    taps * inputs    output channels   positions of the split
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/operands.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/shared_tile.cuh"
#include "cuda/kernels/tables.h"
#include "cuda/launch.h"
#include "cuda/plan.h"

namespace jaxconv::cuda {

struct GemmParams {
  const void* a;
  const void* b;
  Epilogue epilogue;
  Geometry geometry;
  int a_access;
  int b_access;
  int split_depth;
  // Blocks, the fastest-varying first: neighbours read the same pixels, and find them in L2.
  Divisor column_tiles;
  Divisor groups;
  Divisor phases;
  Divisor row_tiles;
  Divisor replicas;
};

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
  static constexpr int kResidentBlocks = kRows * kColumns * sizeof(Acc) > (16 << 10) ? 1 : 3;
  static constexpr bool kActivates = kPass != Pass::kWgrad;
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

  // Runs of 8 sums are permuted within a row, so that a warp's stores spread over the banks.
  JAXCONV_DEVICE static int sum_index(int row, int column) {
    return row * kColumns + (column ^ (row & 3) << 3);
  }
};

// Leaves the block's sums in shared memory.
template <class G, class Engine, class OperandA, class OperandB>
JAXCONV_DEVICE void multiply_tile(const OperandA& a, const OperandB& b, int row, int column,
                                  int first_depth, int depth) {
  using T = typename G::T;
  constexpr int kDepth = G::A::kDepth;
  constexpr int kStageSize = G::A::kSize + G::B::kSize;
  Loader<typename G::A, G::kBlockThreads, OperandA> a_loader(a, row);
  Loader<typename G::B, G::kBlockThreads, OperandB> b_loader(b, column);
  Engine engine;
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
    if (const int ahead = step + G::kStages - 1; ahead < steps) {
      a_loader.fill(stages + filling * kStageSize, first_depth + ahead * kDepth);
      b_loader.fill(stages + filling * kStageSize + G::A::kSize, first_depth + ahead * kDepth);
    }
    commit_copies();
    filling = filling + 1 == G::kStages ? 0 : filling + 1;
    if (step >= 0) {
      const T* oldest = stages + filling * kStageSize;
      engine.multiply({oldest}, {oldest + G::A::kSize});
    }
  }

  block_barrier();
  auto* sums = shared_memory<typename G::Acc>();
  engine.for_each_sum([&](int m, int n, auto sum) { sums[G::sum_index(m, n)] = sum; });
  block_barrier();
}

// `row_index(m)` is where the result holds the tile's row m, or negative if nowhere.
template <class G, int kPack, class RowIndex>
JAXCONV_DEVICE void store_tile(const Epilogue& epilogue, int columns, int64_t first_channel,
                               const RowIndex& row_index) {
  using Sums = Pack<typename G::Acc, kPack>;
  constexpr int kRowPacks = G::kColumns / kPack;
  static_assert(G::kBlockThreads % kRowPacks == 0);
  const int n = thread_index() % kRowPacks * kPack;
  if (n >= columns) return;
  JAXCONV_NO_UNROLL
  for (int m = thread_index() / kRowPacks; m < G::kRows; m += G::kBlockThreads / kRowPacks) {
    const int64_t index = row_index(m);
    if (index < 0) continue;
    const auto sums = load<Sums>(shared_memory<typename G::Acc>() + G::sum_index(m, n));
    finish_pack<typename G::T, G::kActivates>(epilogue, index + n, first_channel + n, sums);
  }
}

template <class G, class Engine, Pass kPass>
JAXCONV_DEVICE void run_block(const GemmParams& params) {
  using T = typename G::T;
  const Geometry& geometry = params.geometry;

  // Find this block's work.
  int item = block_index();
  const int column = params.column_tiles.pop(item) * G::kColumns;
  const int group = params.groups.pop(item);
  const int phase_index = params.phases.pop(item);
  const int row = params.row_tiles.pop(item) * G::kRows;
  const int64_t replica = params.replicas.pop(item);
  const int split = item;
  const Phase phase = kPass == Pass::kDgrad ? Phase(geometry, phase_index) : Phase(geometry);
  const int targets = geometry.targets.value;
  const int filter_rows = phase.tap_count() * geometry.sources.value;

  // Multiply.
  const T* a = static_cast<const T*>(params.a) + replica * geometry.source_size;
  const T* b = static_cast<const T*>(params.b) +
               replica * (kPass == Pass::kWgrad ? geometry.target_size : geometry.filter_size);
  const Windows<T> windows{a + group * geometry.sources.value, params.a_access,
                           geometry.source_channels, geometry, phase};
  if constexpr (kPass == Pass::kDgrad) {
    const TransposedFilter<T> w{b + group * geometry.sources.value, params.b_access,
                                geometry.filter_columns, geometry, phase};
    multiply_tile<G, Engine>(windows, w, row, column, 0, filter_rows);
  } else {
    const int rows = kPass == Pass::kFprop ? filter_rows : geometry.positions;
    const Matrix<T> matrix{b + group * targets, params.b_access, geometry.filter_columns, rows,
                           targets};
    const int64_t skipped = int64_t{split} * params.split_depth;
    const int first = skipped < rows ? static_cast<int>(skipped) : rows;
    const int depth = rows - first < params.split_depth ? rows - first : params.split_depth;
    multiply_tile<G, Engine>(windows, matrix, row, column, first, depth);
  }

  // Store, in 16 bytes at a time where the channels allow it.
  const int channel = group * targets + column;
  const auto row_index = [&](int m) -> int64_t {
    if constexpr (kPass == Pass::kWgrad) {
      const int64_t filter =
          (int64_t{split} * params.replicas.value + replica) * geometry.filter_size;
      return row + m < filter_rows ? filter + int64_t{row + m} * geometry.filter_columns + channel
                                   : -1;
    } else {
      const int64_t pixel = phase.target_pixel(nth_position(geometry, row + m));
      return pixel < 0
                 ? -1
                 : replica * geometry.target_size + pixel * geometry.target_channels + channel;
    }
  };
  constexpr int kPack = kAccessBytes / (sizeof(T) == 1 ? sizeof(int32_t) : sizeof(T));
  const int64_t bias_channel = replica * geometry.target_channels + channel;
  if (targets % kPack == 0) {
    store_tile<G, kPack>(params.epilogue, targets - column, bias_channel, row_index);
  } else {
    store_tile<G, 1>(params.epilogue, targets - column, bias_channel, row_index);
  }
}

template <template <class> class Engine, class T, int kTile, Pass kPass>
__global__ void __launch_bounds__(Gemm<T, kTile, kPass>::kBlockThreads,
                                  Gemm<T, kTile, kPass>::kResidentBlocks)
    gemm(const __grid_constant__ GemmParams params) {
  using G = Gemm<T, kTile, kPass>;
  if constexpr (Engine<G>::kSupported) run_block<G, Engine<G>, kPass>(params);
}

inline GemmParams gemm_params(const Call& call, const Plan& plan) {
  const Problem& problem = call.problem;
  const GemmTile& tile = kGemmTiles[plan.shape];
  const Geometry geometry(problem, TapOrder::kAsStored);
  const int64_t element_bytes = bytes_of(problem.type);
  const int64_t filter_rows = int64_t{geometry.taps} * geometry.sources.value;
  const bool is_wgrad = problem.pass == Pass::kWgrad;
  const int64_t depth = is_wgrad ? ceil_div(geometry.positions, plan.splits) : filter_rows;
  return {.a = call.a,
          .b = call.b,
          .epilogue = call.epilogue,
          .geometry = geometry,
          .a_access = access_elements(geometry.sources.value, element_bytes),
          .b_access = access_elements(problem.group_outputs, element_bytes),
          .split_depth = static_cast<int>(round_up(depth, kDepthBytes / element_bytes)),
          .column_tiles = Divisor(ceil_div(geometry.targets.value, tile.columns)),
          .groups = Divisor(problem.groups),
          .phases = Divisor(geometry.phases),
          .row_tiles = Divisor(ceil_div(is_wgrad ? filter_rows : geometry.positions, tile.rows)),
          .replicas = Divisor(problem.replicas)};
}

template <template <class> class Engine, bool kTensorCores>
void launch_gemm(const char* name, const Call& call, const Plan& plan, cudaStream_t stream) {
  const GemmParams params = gemm_params(call, plan);
  with_type_and_row<std::size(kGemmTiles)>(
      call.problem.type, plan.shape, [&]<class T, int kTile>() {
        constexpr GemmTile kShape = kGemmTiles[kTile];
        if constexpr (kShape.tensor_cores == kTensorCores && kShape.takes(sizeof(T))) {
          const Pass pass = call.problem.pass;
          launch(name,
                 pass == Pass::kFprop   ? gemm<Engine, T, kTile, Pass::kFprop>
                 : pass == Pass::kDgrad ? gemm<Engine, T, kTile, Pass::kDgrad>
                                        : gemm<Engine, T, kTile, Pass::kWgrad>,
                 {plan.blocks, kShape.threads(), kShape.shared_bytes(), stream}, params);
        }
      });
}

}  // namespace jaxconv::cuda
