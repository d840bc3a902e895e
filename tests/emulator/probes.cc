#include "probes.h"

#include <map>
#include <numeric>
#include <ptx.cuh>

#include "cuda/launch.h"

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
      {"global_overrun", read_past_the_input}};
  std::vector<float> in(threads);
  std::vector<float> out(threads);
  std::iota(in.begin(), in.end(), 0.0F);
  launch("probe", probes.at(name), {1, threads, shared_bytes, nullptr},
         Arrays{in.data(), out.data()});
  return out;
}

}  // namespace jaxconv::emulator
