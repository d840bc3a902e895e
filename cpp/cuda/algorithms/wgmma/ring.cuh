// wgmma's shared memory: a ring of stages, which the copy engine fills and the warpgroups drain.
#pragma once

#include <hopper.cuh>

#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

// Steps are numbered through all the tiles of a block, and step n uses stage n % kStages.
template <int kTile>
class Ring {
 public:
  // The warpgroups either share each tile, or take turns, so that one stores while one multiplies.
  static constexpr int kTileWarps = kGemmTiles[kTile].warp_rows;
  static constexpr bool kTakesTurns = kTileWarps < kConsumerWarps;

  // The whole block must call it.
  JAXCONV_DEVICE Ring() {
    auto* const start = shared_memory<uint8_t>();
    stages_ = start + (0U - shared_address(start)) % kSwizzleBytes;
    if (thread_index() == 0) {
      for (unsigned stage = 0; stage < kStages; ++stage) {
        create_barrier(filled(stage), 1);
        create_barrier(drained(stage), kTileWarps);
      }
      for (int consumer = 0; consumer < 2; ++consumer) create_barrier(turn(consumer), kTileWarps);
      publish_barriers();
    }
    block_barrier();
  }

  JAXCONV_DEVICE uint8_t* stage(unsigned step) const {
    return stages_ + step % kStages * kStageBytes;
  }

  JAXCONV_DEVICE float* slab(int warp) const {
    return reinterpret_cast<float*>(stages_ + kStages * kStageBytes) +
           warp * kSlabRows * kSlabColumns;
  }

  // For the producer. Returns the barrier for copies that fill the whole stage.
  JAXCONV_DEVICE uint64_t* start_filling(unsigned step) const {
    wait_for_phase(drained(step), lap(step) ^ 1U);
    arrive_expecting(filled(step), kStageBytes);
    return filled(step);
  }

  // For whole warps of the consumers.
  JAXCONV_DEVICE void wait_until_filled(unsigned step) const {
    wait_for_phase(filled(step), lap(step));
  }
  JAXCONV_DEVICE void release(unsigned step) const { arrive_once(drained(step)); }

  // Without turns, a consumer could be a whole lap ahead, and mistake an earlier step for its own.
  JAXCONV_DEVICE void wait_for_turn(unsigned tile) const {
    if (kTakesTurns && tile > 0) wait_for_phase(turn(tile % 2), (tile - 1) / 2 % 2);
  }
  JAXCONV_DEVICE void end_turn(unsigned tile) const {
    if (kTakesTurns) arrive_once(turn((tile + 1) % 2));
  }

 private:
  static constexpr unsigned kStages = kGemmTiles[kTile].stages;
  static constexpr int kStageBytes = kGemmTiles[kTile].stage_bytes();
  static_assert((2 * kStages + 2) * sizeof(uint64_t) <= kBarriersBytes);

  JAXCONV_DEVICE static unsigned lap(unsigned step) { return step / kStages % 2; }
  JAXCONV_DEVICE static void arrive_once(uint64_t* barrier) {
    if (thread_index() % kWarpSize == 0) arrive(barrier);
  }

  JAXCONV_DEVICE uint64_t* barriers() const {
    return reinterpret_cast<uint64_t*>(slab(kConsumerWarps));
  }
  JAXCONV_DEVICE uint64_t* filled(unsigned step) const { return barriers() + step % kStages; }
  JAXCONV_DEVICE uint64_t* drained(unsigned step) const { return filled(step) + kStages; }
  JAXCONV_DEVICE uint64_t* turn(unsigned consumer) const {
    return barriers() + 2 * kStages + consumer;
  }

  uint8_t* stages_;
};

}  // namespace jaxconv::cuda
