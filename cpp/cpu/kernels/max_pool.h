// See PoolRow, and core/pooling.h for ties and NaN.
#pragma once

#include "cpu/kernels/row.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Those of a window's taps along the row that are not in the padding.
struct InnerTaps {
  int64_t pixel;  // of the first
  int64_t count;
};

JAXCONV_INLINE InnerTaps inner_taps(const Axis& axis, int64_t output) {
  InnerTaps taps{output * axis.stride - axis.pad, axis.kernel};
  for (; taps.count > 0 && taps.pixel < 0; --taps.count) taps.pixel += axis.dilation;
  while (taps.count > 0 && taps.pixel + (taps.count - 1) * axis.dilation >= axis.input)
    --taps.count;
  return taps;
}

// Calls visit(tap, offset in x) in row-major order. The offset is negative in the padding.
template <class Visit>
JAXCONV_INLINE void for_each_in_window(const PoolRow& job, int64_t output, const Visit& visit) {
  const int64_t first = output * job.axis.stride - job.axis.pad;
  int32_t tap = 0;
  for (int64_t row = 0; row < job.source_count; ++row) {
    const int64_t source = job.sources[row];
    for (int64_t i = 0, pixel = first; i < job.axis.kernel; ++i, pixel += job.axis.dilation) {
      const bool exists = source >= 0 && pixel >= 0 && pixel < job.axis.input;
      visit(tap++, exists ? source + pixel * job.pitch : -1);
    }
  }
}

// Calls visit(output, values). At stride 1, the outputs whose windows lie within the row count as
// more channels of the first of them, which fills the vectors however few channels there are.
template <class Visit>
JAXCONV_INLINE void for_each_run(const PoolRow& job, const Visit& visit) {
  const Axis& axis = job.axis;
  const int64_t inside = axis.input + axis.pad - (axis.kernel - 1) * axis.dilation;
  const int64_t end = inside < axis.output ? inside : axis.output;
  const bool merges = axis.stride == 1 && job.channels == job.pitch;
  for (int64_t output = 0, count = 0; output < axis.output; output += count) {
    count = merges && output >= axis.pad && output < end ? end - output : 1;
    visit(output, count * job.channels);
  }
}

// Calls visit<kCount>(part) for groups of neighbouring vectors, of which `part` is the first. They
// share the walk through a window, which takes longer than their arithmetic.
template <class Visit>
JAXCONV_INLINE void in_groups(int64_t values, const Visit& visit) {
  int64_t at = 0;
  const auto take = [&]<int kCount>() {
    constexpr int64_t kValues = int64_t{kCount} * kLanes<float>;
    for (; at + kValues <= values; at += kValues)
      visit.template operator()<kCount>(WholeVector{at});
  };
  take.template operator()<4>();
  take.template operator()<2>();
  take.template operator()<1>();
  if (at < values) visit.template operator()<1>(LastVector{at, values - at});
}

// Prefetches what the next row of windows adds, at the pace at which this row's are computed.
class Upcoming {
 public:
  JAXCONV_INLINE explicit Upcoming(const PoolRow& job) : next_(job.upcoming), pace_(job.pace) {}

  template <int kVectors, class T, class... Others>
  JAXCONV_INLINE void fetch(const T* x, const Others*... others) {
    constexpr int kLineValues = 64 / sizeof(T);
    for (int64_t i = 0; i < pace_; ++i, next_ += int64_t{kVectors} * kLanes<float>) {
      JAXCONV_UNROLL
      for (int at = 0; at < kVectors * kLanes<float>; at += kLineValues) {
        __builtin_prefetch(x + next_ + at, 0, 2);
        (__builtin_prefetch(others + next_ + at, 0, 2), ...);
      }
    }
  }

 private:
  int64_t next_;
  int64_t pace_;
};

// The greatest so far. A NaN is noted apart, so that the next value waits for one instruction.
struct Maxima {
  Floats greatest = broadcast(-__builtin_inff());
  Indices<float> has_nan{};
  Words signs = ~Words{};  // the maximum is negative only if all are, which also orders two zeros

  JAXCONV_INLINE void add(Floats next) {
    greatest = next > greatest ? next : greatest;
    signs &= reinterpret<Words>(next);
    has_nan |= next != next;  // NOLINT(misc-redundant-expression)
  }
  JAXCONV_INLINE Floats result() const {
    const Words bits = reinterpret<Words>(greatest) & (signs | 0x7fffffffU);
    return has_nan ? broadcast(__builtin_nanf("")) : reinterpret<Floats>(bits);
  }
};

template <class T>
[[gnu::flatten]] void max_pool(const PoolRow& description) {
  const PoolRow job = description;  // a copy cannot alias the stores
  const T* x = static_cast<const T*>(job.x);
  const int64_t step = job.axis.dilation * job.pitch;
  Upcoming upcoming(job);
  for_each_run(job, [&](int64_t output, int64_t values) {
    T* const y = static_cast<T*>(job.result) + job.target + output * job.pitch;
    const InnerTaps taps = inner_taps(job.axis, output);
    in_groups(values, [&]<int kCount>(auto part) {
      upcoming.fetch<kCount>(x);
      Maxima maxima[kCount];
      for (int64_t row = 0; row < job.source_count; ++row) {
        if (job.sources[row] < 0) continue;
        const T* pixel = x + job.sources[row] + taps.pixel * job.pitch;
        for (int64_t i = 0; i < taps.count; ++i, pixel += step) {
          JAXCONV_UNROLL
          for (int n = 0; n < kCount; ++n) maxima[n].add(part.get(pixel + n * kLanes<float>));
        }
      }
      JAXCONV_UNROLL
      for (int n = 0; n < kCount; ++n) part.put(y + n * kLanes<float>, maxima[n].result());
    });
  });
}

// The tap that the scan of a window has come to.
struct Winners {
  Floats held = broadcast(-__builtin_inff());
  Indices<float> taps{};

  // The second choice differs from the first only between equal values, and is one instruction.
  JAXCONV_INLINE void add(Indices<float> tap, Floats next) {
    taps = held >= next ? taps : tap;
    held = held > next ? held : next;
  }
};

template <class T>
[[gnu::flatten]] void max_pool_gradient(const PoolRow& description) {
  constexpr int kWidth = kLanes<float>;
  const PoolRow job = description;
  const T* x = static_cast<const T*>(job.x);
  T* dx = static_cast<T*>(job.result);
  const auto taps = static_cast<int32_t>(job.axis.kernel * job.source_count);
  int64_t* const offsets = job.offsets;
  Upcoming upcoming(job);
  for_each_run(job, [&](int64_t output, int64_t values) {
    const T* const dy = static_cast<const T*>(job.dy) + job.target + output * job.pitch;
    for_each_in_window(job, output, [&](int32_t tap, int64_t offset) { offsets[tap] = offset; });
    in_groups(values, [&]<int kCount>(auto part) {
      upcoming.fetch<kCount>(x, dx);
      Winners winners[kCount];
      for (int32_t tap = 0; tap < taps; ++tap) {
        const int64_t offset = offsets[tap];
        JAXCONV_UNROLL
        for (int n = 0; n < kCount; ++n) {
          winners[n].add(broadcast(tap), offset < 0 ? broadcast(-__builtin_inff())
                                                    : part.get(x + offset + n * kWidth));
        }
      }
      if constexpr (std::is_same_v<T, float> && std::is_same_v<decltype(part), LastVector>) {
        // Each lane adds to one pixel, which is less work than a part of a vector for each tap.
        if (part.count <= 4 * int64_t{taps}) {
          const Indices<float> chosen = winners[0].taps;
          for (int lane = 0; lane < part.count; ++lane) {
            const int64_t offset = offsets[chosen[lane]];
            if (offset >= 0) dx[offset + part.at + lane] += dy[part.at + lane];
          }
          return;
        }
      }
      Floats gradients[kCount];
      JAXCONV_UNROLL
      for (int n = 0; n < kCount; ++n) gradients[n] = part.get(dy + n * kWidth);
      // From the last tap, so that a pixel's terms come in the order of the outputs.
      for (int32_t tap = taps - 1; tap >= 0; --tap) {
        if (offsets[tap] < 0) continue;
        T* pixel = dx + offsets[tap];
        JAXCONV_UNROLL
        for (int n = 0; n < kCount; ++n, pixel += kWidth)
          part.put(pixel, part.get(pixel) + (winners[n].taps == tap ? gradients[n] : Floats{}));
      }
    });
  });
}

// The vectors of a plane lie along its rows. Rows that are no multiple of one end with an overlap.
template <class Visit>
JAXCONV_INLINE void along_plane_row(int64_t pixels, const Visit& visit) {
  constexpr int kWidth = kLanes<float>;
  if (pixels < kWidth) return along_row(pixels, visit);
  for (int64_t at = 0; at < pixels - kWidth; at += kWidth) visit(WholeVector{at});
  visit(WholeVector{pixels - kWidth});
}

// The pixels that a row's windows span, counted from the first window's first tap.
struct Line {
  int64_t starts;  // where a window could start, up to the last that does
  int64_t size;
  int64_t begin;  // of those that are not padding
  int64_t end;

  JAXCONV_INLINE explicit Line(const Axis& axis)
      : starts((axis.output - 1) * axis.stride + 1),
        size(starts + (axis.kernel - 1) * axis.dilation),
        begin(within(axis.pad, 0)),
        end(within(axis.pad + axis.input, begin)) {}

  JAXCONV_INLINE void pad(float* line) const {
    for (int64_t at = 0; at < begin; ++at) line[at] = -__builtin_inff();
    for (int64_t at = end; at < size; ++at) line[at] = -__builtin_inff();
  }

 private:
  JAXCONV_INLINE int64_t within(int64_t at, int64_t least) const {
    return at < least ? least : at < size ? at : size;
  }
};

// It goes down the columns, along the line that those give, and then picks by the stride.
template <class T>
[[gnu::flatten]] void max_pool_plane(const PoolRow& description) {
  constexpr int kWidth = kLanes<float>;
  const PoolRow job = description;
  const Axis& axis = job.axis;
  float* const line = job.lines;
  const Line span(axis);

  span.pad(line);
  along_plane_row(span.end - span.begin, [&](auto part) {
    Maxima maxima;
    for (int64_t row = 0; row < job.source_count; ++row) {
      if (job.sources[row] < 0) continue;
      maxima.add(part.get(static_cast<const T*>(job.x) + job.sources[row] + span.begin - axis.pad));
    }
    part.put(line + span.begin, maxima.result());
  });

  for (int64_t at = 0; at < span.starts; at += kWidth) {
    Maxima maxima;
    for (int64_t i = 0; i < axis.kernel; ++i) maxima.add(load(line + at + i * axis.dilation));
    store(line + at, maxima.result());
  }

  if (axis.stride == 2) {
    Indices<float> even{};
    JAXCONV_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) even[lane] = 2 * lane;
    for (int64_t at = 0; at < axis.output; at += kWidth) {
      store(line + at, shuffle(load(line + 2 * at), load(line + 2 * at + kWidth), even));
    }
  }
  for (int64_t at = 1; axis.stride > 2 && at < axis.output; ++at) line[at] = line[at * axis.stride];
  T* const y = static_cast<T*>(job.result) + job.target;
  along_plane_row(axis.output, [&](auto part) { part.put(y, part.get(line)); });
}

// It copies each row into a line, and scans a window at every pixel, whatever the stride.
template <class T>
[[gnu::flatten]] void max_pool_plane_gradient(const PoolRow& description) {
  const PoolRow job = description;
  const Axis& axis = job.axis;
  const Line span(axis);
  for (int64_t row = 0; row < job.source_count; ++row) {
    float* const line = job.lines + row * span.size;
    const int64_t source = job.sources[row];
    span.pad(line);
    along_plane_row(span.end - span.begin, [&](auto part) {
      const T* const x = static_cast<const T*>(job.x);
      part.put(line + span.begin, source < 0 ? broadcast(-__builtin_inff())
                                             : part.get(x + (source + span.begin - axis.pad)));
    });
  }

  const T* const dy = static_cast<const T*>(job.dy) + job.target;
  for (int64_t output = 0; output < axis.output;) {
    const int64_t first = output * axis.stride;
    Floats held = broadcast(-__builtin_inff());
    Indices<float> rows{};
    Indices<float> taps{};
    for (int32_t row = 0; row < job.source_count; ++row) {
      for (int32_t tap = 0; tap < axis.kernel; ++tap) {
        const Floats next = load(job.lines + row * span.size + first + tap * axis.dilation);
        rows = held >= next ? rows : broadcast(row);
        taps = held >= next ? taps : broadcast(tap);
        held = held >= next ? held : next;
      }
    }
    for (int64_t lane = 0; lane < kLanes<float> && output < axis.output;
         lane += axis.stride, ++output) {
      const int64_t source = job.sources[rows[lane]];
      const int64_t pixel = first + lane + taps[lane] * axis.dilation - axis.pad;
      if (source < 0 || pixel < 0 || pixel >= axis.input) continue;
      T* const dx = static_cast<T*>(job.result) + source + pixel;
      const float sum = widen(*dx) + widen(dy[output]);
      if constexpr (std::is_same_v<T, float>) {
        *dx = sum;
      } else {
        LastVector{0, 1}.put(dx, broadcast(sum));
      }
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
