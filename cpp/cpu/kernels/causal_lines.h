// core/causal.h with channels first. A vector holds steps of one channel, and the ids mask lanes.
#pragma once

#include "cpu/kernels/nonlinearity.h"
#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// One band of one channel. Places count from the band's first step, and are negative before it.
template <class T>
class CausalLine {
 public:
  // A band with the history on both sides, and room for a ragged vector.
  using Buffer = float[kCausalBand + 2 * kMaxCausalHistory + 2 * kLanes<float>];

  JAXCONV_INLINE CausalLine(const Causal& job, const CausalPart& part, int64_t channel,
                            int64_t begin, float* staged)
      : job_(job),
        line_(part.sample * job.channels + channel),
        begin_(begin),
        count_(job.steps - begin < kCausalBand ? job.steps - begin : kCausalBand),
        ids_(part.ids ? part.ids + begin : nullptr),
        weights_(job.weights + part.sample * (job.taps + 1) * job.channels + channel),
        x_(staged + job.history) {}

  JAXCONV_INLINE void forward() const {
    stage(count_);
    T* y = static_cast<T*>(job_.result) + first();
    along_row(count_, [&](auto part) { part.put(y, apply(job_.activation, z(part.at))); });
  }

  // `sums` is this band's and this channel's part of the partial sums.
  JAXCONV_INLINE void backward(float* buffer, float* sums) const {
    const int64_t left = job_.steps - begin_;
    const int64_t reach = count_ + job_.history < left ? count_ + job_.history : left;
    stage(reach);
    float* dz = buffer + job_.history;  // zeros stay before it
    const T* dy = static_cast<const T*>(job_.dy) + first();
    along_row(reach, [&](auto part) {
      store(dz + part.at, part.inside(pull_back(job_.activation, z(part.at), part.get(dy))));
    });
    for (int64_t at = reach; at < count_ + job_.history; at += kLanes<float>) {
      store(dz + at, Floats{});
    }

    find_dx(dz, 0, count_, static_cast<T*>(job_.result) + first());
    if (begin_ == 0) {
      find_dx(dz, -job_.history, job_.history, static_cast<T*>(job_.dstate) + line_ * job_.history);
    }
    for (int64_t tap = 0; tap <= job_.taps; ++tap) {
      Floats sum{};
      along_row(count_, [&](auto part) {
        const Floats factor = tap < job_.taps ? input(tap, part.at) : broadcast(1.0F);
        sum += part.inside(load(dz + part.at) * factor);
      });
      sums[tap * job_.channels] = sum_of_lanes<float>(sum);
    }
  }

 private:
  JAXCONV_INLINE int64_t first() const { return line_ * job_.steps + begin_; }
  JAXCONV_INLINE int64_t lag(int64_t tap) const { return job_.history - tap * job_.dilation; }
  JAXCONV_INLINE float weight(int64_t tap) const { return weights_[tap * job_.channels]; }

  JAXCONV_INLINE void stage(int64_t count) const {
    const T* x = static_cast<const T*>(job_.x) + first();
    const T* before =
        begin_ ? x - job_.history : static_cast<const T*>(job_.state) + line_ * job_.history;
    along_row(job_.history,
              [&](auto part) { store(x_ - job_.history + part.at, part.get(before)); });
    along_row(count, [&](auto part) { store(x_ + part.at, part.get(x)); });
  }

  // values[from], or zero where that step is not in the segment of step `to`.
  JAXCONV_INLINE Floats seen(const float* values, int64_t from, int64_t to) const {
    const Floats value = load(values + from);
    if (!ids_) return value;
    return load(ids_ + from) == load(ids_ + to) ? value : Floats{};
  }

  JAXCONV_INLINE Floats input(int64_t tap, int64_t at) const { return seen(x_, at - lag(tap), at); }

  JAXCONV_INLINE Floats z(int64_t at) const {
    Floats sum = broadcast(weight(job_.taps));
    for (int64_t tap = 0; tap < job_.taps; ++tap) sum += weight(tap) * input(tap, at);
    return sum;
  }

  JAXCONV_INLINE void find_dx(const float* dz, int64_t from, int64_t count, T* dx) const {
    along_row(count, [&](auto part) {
      const int64_t at = from + part.at;
      Floats sum{};
      for (int64_t tap = 0; tap < job_.taps; ++tap)
        sum += weight(tap) * seen(dz, at + lag(tap), at);
      part.put(dx, sum);
    });
  }

  const Causal& job_;
  const int64_t line_;
  const int64_t begin_;
  const int64_t count_;
  const int32_t* ids_;
  const float* weights_;
  float* x_;
};

template <class T>
[[gnu::flatten]] void causal_lines(const Causal& description, const CausalPart& part) {
  const Causal job = description;  // a copy cannot alias the stores
  typename CausalLine<T>::Buffer staged = {};
  typename CausalLine<T>::Buffer dz = {};
  const int64_t last_channel = part.first_channel + part.channels;
  for (int64_t channel = part.first_channel; channel < last_channel; ++channel) {
    for (int64_t begin = part.begin; begin < part.end; begin += kCausalBand) {
      const CausalLine<T> line(job, part, channel, begin, staged);
      if (job.dy) {
        const int64_t band = part.sample * job.bands + begin / kCausalBand;
        line.backward(dz, job.partials + band * (job.taps + 1) * job.channels + channel);
      } else {
        line.forward();
      }
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
