#include <algorithm>

#include "cpu/algorithms/operations.h"
#include "cpu/support/ranges.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kWidestVector = kMaxVectorBytes / sizeof(float);

// Extends each sample's ids at both ends, so that the kernels need no bounds.
void extend_ids(const Causal& job, int64_t pitch, int32_t* extended) {
  for (int64_t sample = 0; sample < job.samples; ++sample) {
    const int32_t* ids = job.ids + sample * job.steps;
    std::fill_n(extended + sample * pitch, pitch, ids[0]);
    std::copy_n(ids, job.steps, extended + sample * pitch + job.history);
  }
}

}  // namespace

void causal(const Causal& job, const Pool& pool) {
  const int64_t ids_pitch = job.steps + 2 * job.history + kWidestVector;
  const Scratch<int32_t> ids(Use::kShared, job.ids ? job.samples * ids_pitch : 0);
  if (job.ids) extend_ids(job, ids_pitch, ids.data());

  // A part is long in the direction in which memory is contiguous.
  const int64_t height = job.channels_first ? 16 * kCausalBand : kCausalBand;
  const int64_t width = job.channels_first ? 16 : even_piece(job.channels, 2048, kWidestVector);
  const int64_t down = ceil_div(job.steps, height);
  const int64_t across = ceil_div(job.channels, width);
  const int64_t ring_pitch = round_up(width, kWidestVector);
  const int64_t ring_rows = job.dy && !job.channels_first ? job.history + 1 : 0;

  const auto kernel = streaming_kernels(job.type).causal[job.channels_first];
  const auto run = [&](int64_t begin, int64_t end) {
    const Scratch<float> ring(Use::kSums, ring_rows * ring_pitch);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t sample = item / across / down;
      const Range steps = nth_piece(item / across % down, height, job.steps);
      const Range channels = nth_piece(item % across, width, job.channels);
      const int32_t* own_ids = job.ids ? ids.data() + sample * ids_pitch + job.history : nullptr;
      kernel(job, {sample, steps.begin, steps.end, channels.begin, channels.size(), own_ids,
                   ring.data(), ring_pitch});
    }
  };
  parallel_for(pool.for_streaming(job.samples * job.steps * job.channels),
               job.samples * down * across, run);
}

}  // namespace jaxconv::cpu
