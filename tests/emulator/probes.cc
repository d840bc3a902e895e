#include "probes.h"

#include <hopper.cuh>
#include <map>
#include <numeric>

#include "cuda/algorithms/wgmma/hopper_tile.cuh"
#include "cuda/algorithms/wgmma/tensor_map.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::emulator {
namespace {

using namespace cuda;

struct Arrays {
  const float* in;  // each thread's number
  float* out;
};

// Each thread reads the number of the same lane in the warp before, or its own in the first warp.
template <bool kBarrier>
void read_previous_warp(Arrays arrays) {
  const int thread = thread_index();
  shared_memory<float>()[thread] = arrays.in[thread];
  if (kBarrier) block_barrier();
  arrays.out[thread] = shared_memory<float>()[thread < kWarpSize ? thread : thread - kWarpSize];
}

void skip_barrier_in_one_thread(Arrays /*arrays*/) {
  if (thread_index() != 5) block_barrier();
}

void swap_lanes(Arrays arrays) {
  arrays.out[thread_index()] = shuffle_xor(arrays.in[thread_index()], 3);
}

void swap_in_half_a_warp(Arrays arrays) {
  if (thread_index() % 2 == 0) swap_lanes(arrays);
}

// The copy is in the older of two groups, and the thread waits for all but kPending of them.
template <int kPending>
void copy_then_read(Arrays arrays) {
  float* own = shared_memory<float>() + thread_index();
  *own = 0;
  copy_async<4>(own, arrays.in + thread_index(), true);
  commit_copies();
  commit_copies();
  wait_for_copies<kPending>();
  arrays.out[thread_index()] = *own;
}

template <ptrdiff_t kPitch>
void read_shared_with_pitch(Arrays arrays) {
  arrays.out[thread_index()] = load_shared<float>(shared_memory<float>() + kPitch * thread_index());
}

void read_misaligned(Arrays arrays) { load<double>(arrays.in + 1); }

void read_past_the_input(Arrays arrays) {
  arrays.out[thread_index()] = load<float>(arrays.in + thread_index() + 1);
}

enum class Mistake : uint8_t {
  kNone,
  kUnpublishedBarrier,
  kNoBlockBarrier,
  kNoWait,
  kWrongParity,
  kTooManyBytes,
  kUnalignedStage,
  kNoFence,
  kWriteAfterFence,
  kReadInFlight,
  kWriteInFlight,
  kEarlyRefill,
  kNoCommit,
  kOneWarpSkips,
  kOtherSwizzle,
};

// Multiplies a 64 x 16 matrix of twos by its transpose, so every sum is 64.
template <Mistake kMistake>
void multiply_twos(Arrays arrays) {
  using Tile = HopperTile<64, true>;
  static const std::vector<uint16_t> twos(size_t{64} * 16, 0x4000);
  const CUtensorMap map = matrices_map({twos.data(), 1, 64, 16}, DType::kBFloat16, 64);
  auto* const start = shared_memory<uint16_t>();
  uint16_t* const tile = start + (0U - shared_address(start)) % kSwizzleBytes / 2;
  auto* const barrier = reinterpret_cast<uint64_t*>(start);
  const auto copy = [&] {
    if (thread_index() != kWarpgroupSize - 1) return;
    arrive_expecting(barrier, 2 * Tile::kSize + (kMistake == Mistake::kTooManyBytes ? 16 : 0));
    copy_box(tile - (kMistake == Mistake::kUnalignedStage ? 8 : 0), map, barrier, 0, 0, 0);
  };
  if (thread_index() == kWarpgroupSize - 1) {
    create_barrier(barrier, 1);
    if (kMistake != Mistake::kUnpublishedBarrier) publish_barriers();
  }
  if (kMistake != Mistake::kNoBlockBarrier) block_barrier();
  copy();
  if (kMistake != Mistake::kNoWait)
    wait_for_phase(barrier, kMistake == Mistake::kWrongParity ? 1 : 0);
  if (kMistake == Mistake::kOneWarpSkips && thread_index() < kWarpSize) return;

  float sums[32] = {};
  if (kMistake != Mistake::kNoFence) warpgroup_fence(sums);
  if (kMistake == Mistake::kWriteAfterFence) sums[3] = 1;
  const uint64_t other_swizzle = kMistake == Mistake::kOtherSwizzle ? uint64_t{1} << 63U : 0;
  const uint64_t descriptor = Tile::descriptor(shared_address(tile), 0, 0) | other_swizzle;
  warpgroup_multiply<BFloat16, 64, false, false>(sums, descriptor, descriptor);
  if (kMistake != Mistake::kNoCommit) warpgroup_commit();
  const float early = sums[3];
  if (kMistake == Mistake::kWriteInFlight) sums[3] = 0;
  if (kMistake == Mistake::kEarlyRefill) copy();
  warpgroup_wait<0>(sums);
  arrays.out[thread_index()] = kMistake == Mistake::kReadInFlight ? early : sums[3];
}

}  // namespace

std::vector<float> run_probe(std::string_view name, int threads, int shared_bytes) {
  const std::map<std::string_view, void (*)(Arrays)> probes = {
      {"barrier", read_previous_warp<true>},
      {"missing_barrier", read_previous_warp<false>},
      {"divergent_barrier", skip_barrier_in_one_thread},
      {"shuffle", swap_lanes},
      {"divergent_shuffle", swap_in_half_a_warp},
      {"copy", copy_then_read<1>},
      {"early_read", copy_then_read<2>},
      {"pitch_1", read_shared_with_pitch<1>},
      {"pitch_8", read_shared_with_pitch<8>},
      {"misaligned", read_misaligned},
      {"wgmma", multiply_twos<Mistake::kNone>},
      {"wgmma_unpublished_barrier", multiply_twos<Mistake::kUnpublishedBarrier>},
      {"wgmma_no_block_barrier", multiply_twos<Mistake::kNoBlockBarrier>},
      {"wgmma_no_wait", multiply_twos<Mistake::kNoWait>},
      {"wgmma_wrong_parity", multiply_twos<Mistake::kWrongParity>},
      {"wgmma_too_many_bytes", multiply_twos<Mistake::kTooManyBytes>},
      {"wgmma_unaligned_stage", multiply_twos<Mistake::kUnalignedStage>},
      {"wgmma_no_fence", multiply_twos<Mistake::kNoFence>},
      {"wgmma_write_after_fence", multiply_twos<Mistake::kWriteAfterFence>},
      {"wgmma_read_in_flight", multiply_twos<Mistake::kReadInFlight>},
      {"wgmma_write_in_flight", multiply_twos<Mistake::kWriteInFlight>},
      {"wgmma_early_refill", multiply_twos<Mistake::kEarlyRefill>},
      {"wgmma_no_commit", multiply_twos<Mistake::kNoCommit>},
      {"wgmma_one_warp_skips", multiply_twos<Mistake::kOneWarpSkips>},
      {"wgmma_other_swizzle", multiply_twos<Mistake::kOtherSwizzle>},
      {"global_overrun", read_past_the_input}};
  std::vector<float> in(threads);
  std::vector<float> out(threads);
  std::iota(in.begin(), in.end(), 0.0F);
  launch("probe", probes.at(name), {1, threads, shared_bytes, {}}, Arrays{in.data(), out.data()});
  return out;
}

}  // namespace jaxconv::emulator
