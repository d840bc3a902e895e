#include "probes.h"

#include <map>
#include <ptx.cuh>

#include "cuda/launch.h"

namespace jaxconv::emulator {
namespace {

using namespace cuda;

// Each thread reads the number of the same lane in the warp before, or its own in the first warp.
template <bool kBarrier>
void read_previous_warp(float* out) {
  const int thread = thread_index();
  shared_memory<float>()[thread] = static_cast<float>(thread);
  if (kBarrier) block_barrier();
  out[thread] = shared_memory<float>()[thread < kWarpSize ? thread : thread - kWarpSize];
}

void skip_barrier_in_one_thread(float* /*out*/) {
  if (thread_index() != 5) block_barrier();
}

void shuffle(float* out) {
  out[thread_index()] = shuffle_xor(static_cast<float>(thread_index()), 3);
}

void shuffle_in_half_a_warp(float* out) {
  if (thread_index() % 2 == 0) shuffle(out);
}

}  // namespace

std::vector<float> run_probe(std::string_view name, int threads, int shared_bytes) {
  const std::map<std::string_view, void (*)(float*)> probes = {
      {"barrier", read_previous_warp<true>},
      {"missing_barrier", read_previous_warp<false>},
      {"divergent_barrier", skip_barrier_in_one_thread},
      {"shuffle", shuffle},
      {"divergent_shuffle", shuffle_in_half_a_warp}};
  std::vector<float> out(threads);
  launch("probe", probes.at(name), {1, threads, shared_bytes, nullptr}, out.data());
  return out;
}

}  // namespace jaxconv::emulator
