// The implicit GEMM on Hopper. One thread has the copy engine gather the windows into a ring of
// stages, and two warpgroups multiply them straight from there.
//
// Blocks are persistent: each takes every block_count()-th tile, and the copies run on into the
// next tile while the last one's sums are stored.
#pragma once

#include <hopper.cuh>

#include "cuda/algorithms/wgmma/hopper_tile.cuh"
#include "cuda/algorithms/wgmma/producer.cuh"
#include "cuda/algorithms/wgmma/slabs.cuh"

namespace jaxconv::cuda {

inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters = 232;

template <class T, int kTile, Pass kPass, class Tail>
class Consumer {
 public:
  using Work = GemmWork<T, kTile, kPass>;

  JAXCONV_DEVICE Consumer(const WgmmaParams& params, const TailParams* arrays,
                          const Ring<kTile>& ring, int index)
      : params_(params),
        arrays_(arrays),
        ring_(ring),
        index_(index),
        slabs_(ring.slab(4 * index)) {}

  // The copy engine may still be reading this block's shared memory.
  JAXCONV_DEVICE ~Consumer() {
    if constexpr (kMayStoreBoxes) wait_for_stores<0>();
  }

  // `ordinal` counts the block's tiles.
  JAXCONV_DEVICE void take_tile(const Work& work, unsigned ordinal) {
    const unsigned first = step_;
    step_ += (work.depth() + kDepth - 1) / kDepth;
    if (kTakesTurns && static_cast<int>(ordinal % 2) != index_) return;

    if constexpr (kHasTail<Tail>)
      prefetch_tail<Tail, kColumns>(*arrays_, work, first_row(0), kBands * kPanel, kWarpgroupSize);
    float sums[kBands * kBandSums] = {};
    ring_.wait_for_turn(ordinal);
    JAXCONV_NO_UNROLL
    for (unsigned step = first; step != step_; ++step) {
      ring_.wait_until_filled(step);
      multiply(sums, shared_address(ring_.stage(step)));
      warpgroup_wait<1>(sums);
      if (step != first) ring_.release(step - 1);
    }
    ring_.end_turn(ordinal);
    warpgroup_wait<0>(sums);
    if (step_ != first) ring_.release(step_ - 1);
    if constexpr (kHasTail<Tail>) {
      const int slot = kTakesTurns ? work.slot() : 2 * work.slot() + index_;
      slabs_.template run_tail<Tail>(*arrays_, work, first_row(0), slot, sums);
    } else {
      if constexpr (kMayStoreBoxes) {
        if (params_.stores_boxes)
          return slabs_.store_boxes(params_.result, work, first_row(0), sums);
      }
      slabs_.finish(work, first_row(0), sums);
    }
  }

 private:
  static constexpr bool kTakesTurns = Ring<kTile>::kTakesTurns;
  static constexpr int kRows = kGemmTiles[kTile].rows;
  static constexpr int kColumns = kGemmTiles[kTile].columns;
  static constexpr int kDepth = kDepthBytes / sizeof(T);
  static constexpr int kBands = kRows / kPanel / (kTakesTurns ? 1 : 2);  // of 64 rows
  static constexpr int kBandSums = kColumns / 2;
  static constexpr bool kMayStoreBoxes = !kHasTail<Tail> && sizeof(T) == 2 && kPass != Pass::kWgrad;
  using A = HopperTile<kRows, kPass != Pass::kWgrad>;
  using B = HopperTile<kColumns, rows_of_b_along_depth(kPass, sizeof(T))>;
  using Sums = float[kBands * kBandSums];

  JAXCONV_DEVICE int first_row(int band) const {
    return ((kTakesTurns ? 0 : index_ * kBands) + band) * kPanel;
  }

  JAXCONV_DEVICE void multiply(Sums& sums, uint32_t stage) const {
    warpgroup_fence(sums);
    JAXCONV_UNROLL
    for (int depth = 0; depth < A::kDepth; depth += 16) {
      JAXCONV_UNROLL
      for (int band = 0; band < kBands; ++band) {
        warpgroup_multiply<T, kColumns, !A::kRowsAlongDepth, !B::kRowsAlongDepth>(
            sums + band * kBandSums,
            A::descriptor(stage + first_row(0) * kDepthBytes, band * kPanel, depth),
            B::descriptor(stage + kRows * kDepthBytes, 0, depth));
      }
    }
    warpgroup_commit();
  }

  const WgmmaParams& params_;
  const TailParams* arrays_;
  const Ring<kTile>& ring_;
  int index_;
  WarpSlabs<T, kPass, kBands, kColumns> slabs_;
  unsigned step_ = 0;
};

template <class T, int kTile, Pass kPass>
struct Wgmma {
  using Params = WgmmaParams;
  static constexpr int kBlockThreads = kWarpgroupSize + kConsumerWarps * kWarpSize;
  static constexpr int kResidentBlocks = 1;

  template <class Tail>
  JAXCONV_DEVICE static void run(const Params& params, const TailParams& arrays) {
    take_tiles<Tail>(params, &arrays);
  }

  template <class Tail>
  JAXCONV_DEVICE static void take_tiles(const Params& params, const TailParams* arrays) {
    const Ring<kTile> ring;
    const auto for_each_tile = [&](const auto& visit) {
      unsigned ordinal = 0;
      JAXCONV_NO_UNROLL
      for (unsigned tile = block_index(); tile < static_cast<unsigned>(params.gemm.tiles);
           tile += block_count()) {
        visit(GemmWork<T, kTile, kPass>(params.gemm, static_cast<int>(tile)), ordinal++);
      }
    };
    if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
      shrink_registers<kProducerRegisters>();
      Producer<T, kTile, kPass> producer(params, ring);
      if (thread_index() == 0)
        for_each_tile([&](const auto& work, unsigned) { producer.copy_tile(work); });
    } else {
      grow_registers<kConsumerRegisters>();
      Consumer<T, kTile, kPass, Tail> consumer(params, arrays, ring, warpgroup - 1);
      for_each_tile([&](const auto& work, unsigned ordinal) { consumer.take_tile(work, ordinal); });
    }
  }
};

}  // namespace jaxconv::cuda
