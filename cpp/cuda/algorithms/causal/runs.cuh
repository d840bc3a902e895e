// A causal filter that is compiled for its taps and its activation. A thread takes a run of steps
// in a few channels, with its weights in registers, and loads each of their values once. A block
// takes one band.
#pragma once

#include <ptx.cuh>

#include "core/causal.h"
#include "cuda/algorithms/causal/nonlinearity.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/planning/tiles.h"

namespace jaxconv::cuda {

inline constexpr int kRunSteps = 16;
inline constexpr int kBandRuns = kCausalBand / kRunSteps;
inline constexpr int kRunUnits = kThreads / kBandRuns;  // of channels, per block

// With the channels first, a thread has one channel and the steps are whole 16 bytes.
template <class T, int kChannels, bool kChannelsFirst, int kTaps, Activation kActivation,
          bool kHasIds>
class CausalRun {
  static constexpr int kHistory = kTaps - 1;
  using Values = Pack<float, kChannels>;

 public:
  JAXCONV_DEVICE explicit CausalRun(const Causal& job) : job_(job) {
    const auto across = static_cast<int>(ceil_div(job.channels, kRunUnits * kChannels));
    band_ = block_index() / across;
    sample_ = band_ / static_cast<int>(job.bands);
    run_ = kChannelsFirst ? thread_index() % kBandRuns : thread_index() / kRunUnits;
    unit_ = kChannelsFirst ? thread_index() / kBandRuns : thread_index() % kRunUnits;
    first_channel_ = block_index() % across * kRunUnits * kChannels;
    channel_ = first_channel_ + unit_ * kChannels;
    begin_ = (band_ - sample_ * static_cast<int>(job.bands)) * kCausalBand + run_ * kRunSteps;
    left_ = channel_ < job.channels ? static_cast<int>(job.steps) - begin_ : 0;
  }

  JAXCONV_DEVICE void forward() {
    if (left_ <= 0) return;
    start<kRunSteps>();
    Values y[kRunSteps];
    JAXCONV_UNROLL
    for (int s = 0; s < kRunSteps; ++s) {
      const Values z = sums(s);
      JAXCONV_UNROLL
      for (int c = 0; c < kChannels; ++c) y[s].at[c] = activated(kActivation, z.at[c]).value;
      write(y, s);
    }
  }

  JAXCONV_DEVICE void backward() {
    Values totals[kTaps + 1] = {};
    if (left_ > 0) pull_back(totals);
    auto* const scratch = shared_memory<float>();
    constexpr int kColumns = kRunUnits * kChannels;
    JAXCONV_UNROLL
    for (int k = 0; k <= kTaps; ++k)
      store(scratch + (k * kBandRuns + run_) * kColumns + unit_ * kChannels, totals[k]);
    block_barrier();
    for (int i = thread_index(); i < (kTaps + 1) * kColumns; i += kThreads) {
      const int k = i / kColumns;
      const int channel = first_channel_ + i % kColumns;
      float total = 0;
      JAXCONV_UNROLL
      for (int run = 0; run < kBandRuns; ++run)
        total += scratch[(k * kBandRuns + run) * kColumns + i % kColumns];
      if (channel < job_.channels)
        job_.partials[(int64_t{band_} * (kTaps + 1) + k) * job_.channels + channel] = total;
    }
  }

 private:
  static constexpr int kReach = kRunSteps + kHistory;  // the results that its steps take part in
  static constexpr int kChunk = kAccessBytes / sizeof(T);

  JAXCONV_DEVICE int pitch() const { return kChannelsFirst ? 1 : static_cast<int>(job_.channels); }

  template <class Element>
  JAXCONV_DEVICE Element* at(Element* image, int64_t steps, int step) const {
    return image + (kChannelsFirst ? (sample_ * job_.channels + channel_) * steps + step
                                   : (sample_ * steps + step) * job_.channels + channel_);
  }

  // The steps that do not exist are zero.
  template <int kSteps>
  JAXCONV_DEVICE void read(const void* image, Values* to) const {
    constexpr int kTogether = kChannelsFirst ? kChunk : 1;
    using Raw = Stored<T, kTogether * kChannels>;
    const T* const first = at(static_cast<const T*>(image), job_.steps, begin_);
    Raw raw[ceil_div(kSteps, kTogether)] = {};
    JAXCONV_UNROLL
    for (int s = 0; s < kSteps; s += kTogether)
      load_if(s < left_, raw[s / kTogether], nth_line(first, s, pitch()));
    JAXCONV_UNROLL
    for (int i = 0; i < kSteps * kChannels; ++i) {
      const auto wide = widened<T, kTogether * kChannels>(raw[i / kChannels / kTogether]);
      to[i / kChannels].at[i % kChannels] = wide.at[i % (kTogether * kChannels)];
    }
  }

  // It is called for each step in turn, and stores as soon as it has a whole access.
  JAXCONV_DEVICE void write(const Values (&values)[kRunSteps], int s) const {
    constexpr int kTogether = kChannelsFirst ? kChunk : 1;
    const int first = s + 1 - kTogether;
    if ((s + 1) % kTogether != 0 || first >= left_) return;
    Pack<float, kTogether * kChannels> pack;
    JAXCONV_UNROLL
    for (int i = 0; i < kTogether * kChannels; ++i)
      pack.at[i] = values[first + i / kChannels].at[i % kChannels];
    store_pack(nth_line(at(static_cast<T*>(job_.result), job_.steps, begin_), first, pitch()),
               pack);
  }

  // Loads what the results of that many steps need.
  template <int kSteps>
  JAXCONV_DEVICE void start() {
    read<kSteps>(job_.x, x_ + kHistory);
    const T* const before = begin_ == 0
                                ? at(static_cast<const T*>(job_.state), kHistory, 0)
                                : at(static_cast<const T*>(job_.x), job_.steps, begin_ - kHistory);
    JAXCONV_UNROLL
    for (int s = 0; s < kHistory; ++s) x_[s] = load_pack<kChannels>(nth_line(before, s, pitch()));
    const float* const weights = job_.weights + sample_ * job_.channels * (kTaps + 1) + channel_;
    JAXCONV_UNROLL
    for (int k = 0; k <= kTaps; ++k)
      weights_[k] = load_pack<kChannels>(nth_line(weights, k, static_cast<int>(job_.channels)));
    if constexpr (kHasIds) read_ids<kSteps>();
  }

  // The state belongs to the first step's segment.
  template <int kSteps>
  JAXCONV_DEVICE void read_ids() {
    constexpr int kTogether = kChannelsFirst ? 4 : 1;
    const int32_t* const ids = job_.ids + sample_ * job_.steps + begin_;
    Pack<int32_t, kTogether> packs[ceil_div(kSteps, kTogether)] = {};
    JAXCONV_UNROLL
    for (int s = 0; s < kSteps; s += kTogether) load_if(s < left_, packs[s / kTogether], ids + s);
    JAXCONV_UNROLL
    for (int s = 0; s < kSteps; ++s) ids_[kHistory + s] = packs[s / kTogether].at[s % kTogether];
    JAXCONV_UNROLL
    for (int s = -kHistory; s < 0; ++s) ids_[kHistory + s] = begin_ == 0 ? ids_[kHistory] : ids[s];
  }

  // Whether tap k of result s stays within its segment.
  JAXCONV_DEVICE bool counts(int s, int k) const {
    return !kHasIds || ids_[s + k] == ids_[s + kHistory];
  }
  JAXCONV_DEVICE float input(int s, int k, int c) const {
    return counts(s, k) ? x_[s + k].at[c] : 0;
  }

  JAXCONV_DEVICE Values sums(int s) const {
    Values z = weights_[kTaps];
    JAXCONV_UNROLL
    for (int i = 0; i < kTaps * kChannels; ++i) {
      const int c = i % kChannels;
      z.at[c] += weights_[i / kChannels].at[c] * input(s, i / kChannels, c);
    }
    return z;
  }

  // Of step s, which in the first run may be one of the state's.
  JAXCONV_DEVICE Values gathered(const Values (&dz)[kReach], int s) const {
    Values dx{};
    JAXCONV_UNROLL
    for (int i = 0; i < kTaps * kChannels; ++i) {
      const int k = i / kChannels;
      const int c = i % kChannels;
      const int result = s + kHistory - k;
      if (result >= 0 && result < left_ && counts(result, k))
        dx.at[c] += weights_[k].at[c] * dz[result].at[c];
    }
    return dx;
  }

  JAXCONV_DEVICE void pull_back(Values (&totals)[kTaps + 1]) {
    Values dz[kReach];
    Values dx[kRunSteps];
    read<kReach>(job_.dy, dz);
    start<kReach>();
    JAXCONV_UNROLL
    for (int s = 0; s < kReach; ++s) {
      const Values z = sums(s);
      JAXCONV_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        const float slope = activated(kActivation, z.at[c]).slope;
        dz[s].at[c] = slope == 0 ? 0 : slope * dz[s].at[c];
        if (s >= kRunSteps || s >= left_) continue;
        JAXCONV_UNROLL
        for (int k = 0; k <= kTaps; ++k)
          totals[k].at[c] += k < kTaps ? dz[s].at[c] * input(s, k, c) : dz[s].at[c];
      }
      const int complete = s - kHistory;  // the step whose last term this was
      if (complete >= 0) {
        dx[complete] = gathered(dz, complete);
        write(dx, complete);
      } else if (begin_ == 0) {
        store_pack(at(static_cast<T*>(job_.dstate), kHistory, s), gathered(dz, complete));
      }
    }
  }

  const Causal& job_;
  int band_;  // counted over all samples
  int sample_;
  int run_;
  int unit_;
  int first_channel_;  // of the block
  int channel_;
  int begin_;
  int left_;  // steps from there on
  Values weights_[kTaps + 1];
  Values x_[kHistory + kReach];  // These two start kHistory steps before the run.
  int ids_[kHistory + kReach];
};

template <class Run, bool kIsGradient>
struct CausalRuns {
  using Params = Causal;
  static constexpr int kBlockThreads = kThreads;
  static constexpr int kResidentBlocks = 2;

  JAXCONV_DEVICE static void run(const Params& job) {
    if constexpr (kIsGradient) {
      Run(job).backward();
    } else {
      Run(job).forward();
    }
  }
};

}  // namespace jaxconv::cuda
