// core/causal.h with channels last. A vector holds channels, so the ids are compared once per row.
#pragma once

#include "cpu/kernels/nonlinearity.h"
#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// The rows that count in one sum, each with the offset of its tap's weights.
template <class T>
struct Terms {
  const T* rows[kMaxCausalTaps];
  int64_t taps[kMaxCausalTaps];
  int count = 0;

  JAXCONV_INLINE void add(const T* row, int64_t tap) {
    rows[count] = row;
    taps[count++] = tap;
  }

  JAXCONV_INLINE Floats sum(auto part, const float* weights, Floats start) const {
    for (int i = 0; i < count; ++i) start += part.get(rows[i]) * part.get(weights + taps[i]);
    return start;
  }
};

template <class T>
class CausalRows {
 public:
  JAXCONV_INLINE CausalRows(const Causal& job, const CausalPart& part)
      : job_(job),
        part_(part),
        bias_(job.taps * job.channels),
        weights_(job.weights + part.sample * (bias_ + job.channels) + part.first_channel) {}

  JAXCONV_INLINE void forward() const {
    for (int64_t step = part_.begin; step < part_.end; ++step) {
      const Terms<T> terms = window(step);
      T* y = row<T>(job_.result, nullptr, step);
      along_row(part_.channels, [&](auto at) { at.put(y, apply(job_.activation, z(terms, at))); });
    }
  }

  // dx lags behind dz by the history, so a band finds the next one's first rows of dz again.
  JAXCONV_INLINE void backward() const {
    const int64_t band = part_.sample * job_.bands + part_.begin / kCausalBand;
    float* sums = job_.partials + band * (bias_ + job_.channels) + part_.first_channel;
    for (int64_t tap = 0; tap <= job_.taps; ++tap) {
      along_row(part_.channels, [&](auto at) { at.put(sums + tap * job_.channels, Floats{}); });
    }
    for (int64_t step = part_.begin; step < part_.end + job_.history; ++step) {
      if (step < job_.steps) find_dz(step, step < part_.end ? sums : nullptr);
      if (step - job_.history >= part_.begin || part_.begin == 0) find_dx(step - job_.history);
    }
  }

 private:
  template <class Element, class Void>
  JAXCONV_INLINE Element* row(Void* image, std::type_identity_t<Void>* state, int64_t step) const {
    const int64_t index =
        step < 0 ? (part_.sample + 1) * job_.history + step : part_.sample * job_.steps + step;
    return static_cast<Element*>(step < 0 ? state : image) + index * job_.channels +
           part_.first_channel;
  }

  JAXCONV_INLINE float* dz(int64_t step) const {
    return part_.ring + step % (job_.history + 1) * part_.ring_pitch;
  }

  JAXCONV_INLINE bool together(int64_t a, int64_t b) const {
    return !part_.ids || part_.ids[a] == part_.ids[b];
  }

  JAXCONV_INLINE Terms<T> window(int64_t step) const {
    Terms<T> terms;
    for (int64_t tap = 0; tap < job_.taps; ++tap) {
      const int64_t source = step - job_.history + tap * job_.dilation;
      if (!together(source, step)) continue;
      terms.add(row<const T>(job_.x, job_.state, source), tap * job_.channels);
    }
    return terms;
  }

  JAXCONV_INLINE Floats z(const Terms<T>& terms, auto at) const {
    return terms.sum(at, weights_, at.get(weights_ + bias_));
  }

  JAXCONV_INLINE void find_dz(int64_t step, float* sums) const {
    const Terms<T> terms = window(step);
    const T* dy = row<const T>(job_.dy, nullptr, step);
    float* kept = dz(step);
    along_row(part_.channels, [&](auto at) {
      const Floats value = pull_back(job_.activation, z(terms, at), at.get(dy));
      store(kept + at.at, value);
      if (!sums) return;
      at.put(sums + bias_, at.get(sums + bias_) + value);
      for (int i = 0; i < terms.count; ++i) {
        at.put(sums + terms.taps[i], at.get(sums + terms.taps[i]) + value * at.get(terms.rows[i]));
      }
    });
  }

  JAXCONV_INLINE void find_dx(int64_t step) const {
    Terms<float> terms;
    for (int64_t tap = 0; tap < job_.taps; ++tap) {
      const int64_t target = step + job_.history - tap * job_.dilation;
      if (target < 0 || target >= job_.steps || !together(step, target)) continue;
      terms.add(dz(target), tap * job_.channels);
    }
    T* dx = row<T>(job_.result, job_.dstate, step);
    along_row(part_.channels, [&](auto at) { at.put(dx, terms.sum(at, weights_, Floats{})); });
  }

  const Causal job_;  // copies cannot alias the stores
  const CausalPart part_;
  const int64_t bias_;  // its offset among the weights
  const float* weights_;
};

template <class T>
[[gnu::flatten]] void causal_rows(const Causal& job, const CausalPart& part) {
  const CausalRows<T> rows(job, part);
  job.dy ? rows.backward() : rows.forward();
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
