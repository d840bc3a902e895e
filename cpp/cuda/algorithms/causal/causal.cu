// A block takes one band of a few channels, and a warp's lanes lie along the contiguous axis.
// Taps share their loads in L1, so each array passes through memory once.
#include <ptx.cuh>

#include "core/scalar.h"
#include "cuda/algorithms/causal/causal.h"
#include "cuda/algorithms/causal/nonlinearity.cuh"
#include "cuda/kernels/block_sum.cuh"

namespace jaxconv::cuda {
namespace {

template <bool kChannelsFirst>
constexpr int kChannels = kChannelsFirst ? kThreads / kWarpSize : kWarpSize;

// What one thread sees: one channel of one band. Steps count from the band's first.
template <class T, bool kChannelsFirst>
struct Lane {
  static constexpr int kWidth = kChannels<kChannelsFirst>;
  static constexpr int kStride = kThreads / kWidth;  // between the steps of one thread

  JAXCONV_DEVICE explicit Lane(const Causal& job) : job(job) {
    const auto across = static_cast<int>((job.channels + kWidth - 1) / kWidth);
    band = block_index() / across;
    sample = band / static_cast<int>(job.bands);
    begin = (band - sample * job.bands) * kCausalBand;
    column = kChannelsFirst ? thread_index() / kStride : thread_index() % kWidth;
    first = kChannelsFirst ? thread_index() % kStride : thread_index() / kWidth;
    channel = int64_t{block_index() % across} * kWidth + column;
    history = static_cast<int>(job.history);
    taps = static_cast<int>(job.taps);
  }

  JAXCONV_DEVICE bool exists() const { return channel < job.channels; }

  // The steps from the band's first that exist, up to a limit.
  JAXCONV_DEVICE int steps(int limit) const {
    const int64_t left = exists() ? job.steps - begin : 0;
    return left < limit ? static_cast<int>(left) : limit;
  }

  JAXCONV_DEVICE int64_t offset(int64_t step, int64_t steps) const {
    return kChannelsFirst ? (sample * job.channels + channel) * steps + step
                          : (sample * steps + step) * job.channels + channel;
  }

  template <class Element>
  JAXCONV_DEVICE Element& at(Element* image, Element* state, int step) const {
    return begin + step < 0 ? state[offset(history + step, history)]
                            : image[offset(begin + step, job.steps)];
  }

  JAXCONV_DEVICE float read(const void* image, const void* state, int step) const {
    return to_accumulator(at(static_cast<const T*>(image), static_cast<const T*>(state), step));
  }

  JAXCONV_DEVICE void write(int step, float value) const {
    at(static_cast<T*>(job.result), static_cast<T*>(job.dstate), step) = from_accumulator<T>(value);
  }

  JAXCONV_DEVICE int32_t id(int step) const {
    return job.ids ? job.ids[sample * job.steps + (begin + step < 0 ? 0 : begin + step)] : 0;
  }

  JAXCONV_DEVICE int lag(int tap) const { return history - tap * static_cast<int>(job.dilation); }

  JAXCONV_DEVICE float weight(int tap) const {
    return job.weights[(sample * (taps + 1) + tap) * job.channels + channel];
  }

  JAXCONV_DEVICE float input(int tap, int step) const {
    return id(step - lag(tap)) == id(step) ? read(job.x, job.state, step - lag(tap)) : 0;
  }

  JAXCONV_DEVICE Activated output(int step) const {
    float z = weight(taps);
    for (int tap = 0; tap < taps; ++tap) z += weight(tap) * input(tap, step);
    return activated(job.activation, z);
  }

  const Causal& job;
  int band;  // counted over all samples
  int64_t sample;
  int64_t begin;
  int64_t channel;
  int column;
  int first;
  int history;
  int taps;
};

template <class T, bool kChannelsFirst>
__global__ void __launch_bounds__(kThreads) causal_forward(const __grid_constant__ Causal job) {
  const Lane<T, kChannelsFirst> lane(job);
  for (int step = lane.first; step < lane.steps(kCausalBand); step += lane.kStride) {
    lane.write(step, lane.output(step).value);
  }
}

template <class T, bool kChannelsFirst>
__global__ void __launch_bounds__(kThreads) causal_backward(const __grid_constant__ Causal job) {
  const Lane<T, kChannelsFirst> lane(job);
  const int count = lane.steps(kCausalBand);
  const int reach = lane.steps(kCausalBand + lane.history);
  const auto dz = [&](int step) -> float& {
    const int place = kChannelsFirst ? lane.column * (kCausalBand + lane.history) + step
                                     : step * lane.kWidth + lane.column;
    return shared_memory<float>()[kThreads + place];  // after block_sum's
  };

  // dz, as far as it reaches into this band's dx.
  for (int step = lane.first; step < reach; step += lane.kStride) {
    const float slope = lane.output(step).slope;
    dz(step) = slope == 0 ? 0 : slope * lane.read(job.dy, nullptr, step);
  }
  block_barrier();

  // dx, which in the first band starts with the state's.
  const int start = lane.begin == 0 && lane.exists() ? -lane.history : 0;
  for (int step = start + lane.first; step < count; step += lane.kStride) {
    float dx = 0;
    for (int tap = 0; tap < lane.taps; ++tap) {
      const int target = step + lane.lag(tap);
      if (target < 0 || target >= reach || lane.id(target) != lane.id(step)) continue;
      dx += lane.weight(tap) * dz(target);
    }
    lane.write(step, dx);
  }

  // This band's part of each tap's cotangent, and then of the bias's.
  for (int tap = 0; tap <= lane.taps; ++tap) {
    float sum = 0;
    for (int step = lane.first; step < count; step += lane.kStride) {
      sum += dz(step) * (tap < lane.taps ? lane.input(tap, step) : 1);
    }
    if constexpr (kChannelsFirst) {
      for (int mask = kWarpSize / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
    } else {
      sum = block_sum(sum, lane.kWidth);
    }
    if (lane.first == 0 && lane.exists()) {
      job.partials[(lane.band * (job.taps + 1) + tap) * job.channels + lane.channel] = sum;
    }
  }
}

template <class T, bool kChannelsFirst>
void enqueue(const Causal& job, Stream stream) {
  constexpr int kWidth = kChannels<kChannelsFirst>;
  const int64_t blocks = job.samples * job.bands * ceil_div(job.channels, kWidth);
  if (blocks > INT32_MAX) throw std::invalid_argument("x has too many samples for one launch");
  if (blocks == 0) return;
  if (!job.dy) {
    return launch("the causal kernel", causal_forward<T, kChannelsFirst>,
                  {blocks, kThreads, 0, stream}, job);
  }
  const int64_t dz_bytes = (kCausalBand + job.history) * kWidth * int64_t{sizeof(float)};
  launch("the causal kernel's gradient", causal_backward<T, kChannelsFirst>,
         {blocks, kThreads, kBlockSumBytes<float> + dz_bytes, stream}, job);
}

}  // namespace

void causal(const Causal& job, Stream stream) {
  with_operand_type(job.type, [&]<class T>(T) {
    if constexpr (std::is_same_v<Accumulator<T>, float>) {
      (job.channels_first ? enqueue<T, true> : enqueue<T, false>)(job, stream);
    }
  });
}

}  // namespace jaxconv::cuda
