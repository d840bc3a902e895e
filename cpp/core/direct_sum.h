// The sum behind one element of a result, straight from the definition in problem.h.
// The direct kernels of both back ends only decide who computes which element.
#pragma once

#include "core/problem.h"
#include "core/scalar.h"

namespace jaxconv {

// Removes the fastest-varying coordinate from a flat index, and returns it.
JAXCONV_SHARED int64_t pop(int64_t& index, int64_t extent) {
  const int64_t coordinate = index % extent;
  index /= extent;
  return coordinate;
}

// The pixel of `a` that a tap pairs with a pixel of the result, or -1.
JAXCONV_SHARED int64_t paired_pixel(const Axis& axis, bool transposed, int64_t at, int64_t tap) {
  const int64_t shift = tap * axis.dilation - axis.pad;
  if (!transposed) {
    const int64_t input = at * axis.stride + shift;
    return input >= 0 && input < axis.input ? input : -1;
  }
  const int64_t strided = at - shift;
  const int64_t output = axis.stride == 1 ? strided : strided / axis.stride;
  return strided >= 0 && output * axis.stride == strided && output < axis.output ? output : -1;
}

// How many taps are less than that far from the first.
JAXCONV_SHARED int64_t taps_before(const Axis& axis, int64_t distance) {
  if (distance <= 0) return 0;
  const int64_t taps = axis.dilation == 1 ? distance : (distance - 1) / axis.dilation + 1;
  return taps < axis.kernel ? taps : axis.kernel;
}

// One loop per axis. Calls visit(pixel, tap) with flat indices into `a` and the filter.
template <int kAxis, int kRank, class Visit>
JAXCONV_SHARED void for_each_tap(const Problem& problem, const int64_t (&at)[kRank], int64_t pixel,
                                 int64_t tap, const Visit& visit) {
  if constexpr (kAxis == kRank) {
    visit(pixel, tap);
  } else {
    const Axis& axis = problem.axes[kAxis];
    const bool transposed = problem.pass == Pass::kDgrad;
    // Most of a long filter may lie outside `a`.
    const int64_t start = axis.pad + (transposed ? at[kAxis] - (axis.output - 1) * axis.stride
                                                 : -at[kAxis] * axis.stride);
    const int64_t span = transposed ? (axis.output - 1) * axis.stride + 1 : axis.input;
    const int64_t end = taps_before(axis, start + span);
    for (int64_t t = taps_before(axis, start); t < end; ++t) {
      const int64_t paired = paired_pixel(axis, transposed, at[kAxis], t);
      if (paired < 0) continue;
      for_each_tap<kAxis + 1>(problem, at, pixel * (transposed ? axis.output : axis.input) + paired,
                              tap * axis.kernel + (problem.flip ? axis.kernel - 1 - t : t), visit);
    }
  }
}

// fprop and dgrad. `index` counts over all replicas.
template <class T, int kRank>
JAXCONV_SHARED Accumulator<T> window_sum(const Call& call, int64_t index) {
  const Problem& problem = call.problem;
  const bool transposed = problem.pass == Pass::kDgrad;
  const int64_t channel = pop(index, transposed ? problem.group_inputs : problem.group_outputs);
  const int64_t group = pop(index, problem.groups);
  int64_t at[kRank];
  for (int i = kRank - 1; i >= 0; --i) {
    at[i] = pop(index, transposed ? problem.axes[i].input : problem.axes[i].output);
  }
  const int64_t sample = index;
  const int64_t replica = sample / problem.batch;

  const int64_t depth = transposed ? problem.group_outputs : problem.group_inputs;
  const int64_t w_step = transposed ? 1 : problem.outputs();
  const int64_t w_first = replica * problem.w_size() + group * problem.group_outputs +
                          channel * (transposed ? problem.outputs() : 1);
  const T* a = static_cast<const T*>(call.a);
  const T* w = static_cast<const T*>(call.b);
  LongSum<Accumulator<T>> sum;
  for_each_tap<0>(problem, at, sample, 0, [&](int64_t pixel, int64_t tap) {
    const int64_t a_at = (pixel * problem.groups + group) * depth;
    const int64_t w_at = w_first + tap * problem.group_inputs * problem.outputs();
    for (int64_t c = 0; c < depth; ++c) sum.add(widen(a[a_at + c]) * widen(w[w_at + c * w_step]));
  });
  return sum.total();
}

// wgrad, over pixels [begin, end) of one replica's dy. `index` counts over all replicas.
template <class T, int kRank>
JAXCONV_SHARED Accumulator<T> pixel_sum(const Call& call, int64_t index, int64_t begin,
                                        int64_t end) {
  const Problem& problem = call.problem;
  const int64_t output = pop(index, problem.outputs());
  const int64_t input =
      output / problem.group_outputs * problem.group_inputs + pop(index, problem.group_inputs);
  int64_t tap[kRank];
  for (int i = kRank - 1; i >= 0; --i) {
    const int64_t t = pop(index, problem.axes[i].kernel);
    tap[i] = problem.flip ? problem.axes[i].kernel - 1 - t : t;
  }
  const T* x = static_cast<const T*>(call.a) + index * problem.x_size();
  const T* dy = static_cast<const T*>(call.b) + index * problem.y_size();

  const Axis& last = problem.axes[kRank - 1];
  LongSum<Accumulator<T>> sum;
  for (int64_t pixel = begin; pixel < end;) {
    // Find this row of dy in x.
    int64_t rest = pixel;
    int64_t at = pop(rest, last.output);
    int64_t row = 0;
    int64_t pitch = last.input;
    bool inside = true;
    for (int i = kRank - 2; i >= 0; --i) {
      const Axis& axis = problem.axes[i];
      const int64_t paired = paired_pixel(axis, false, pop(rest, axis.output), tap[i]);
      inside = inside && paired >= 0;
      row += paired * pitch;
      pitch *= axis.input;
    }
    row += rest * pitch;

    for (; at < last.output && pixel < end; ++at, ++pixel) {
      const int64_t paired = paired_pixel(last, false, at, tap[kRank - 1]);
      if (!inside || paired < 0) continue;
      sum.add(widen(x[(row + paired) * problem.inputs() + input]) *
              widen(dy[pixel * problem.outputs() + output]));
    }
  }
  return sum.total();
}

// Calls body.operator()<T, kRank>() with the problem's operand type and rank.
template <class Body>
void with_type_and_rank(const Problem& problem, const Body& body) {
  with_operand_type(problem.type, [&]<class T>(T) {
    if (problem.rank == kTunedRank) return body.template operator()<T, kTunedRank>();
    body.template operator()<T, kMaxRank>();
  });
}

}  // namespace jaxconv
