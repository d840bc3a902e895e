// The whole epilogue, a vector at a time. See Store.
#pragma once

#include "cpu/kernels/exponential.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

template <class Acc>
JAXCONV_INLINE Vector<Acc> activate(Activation activation, Vector<Acc> z) {
  if (activation == Activation::kNone) return z;
  if constexpr (std::is_floating_point_v<Acc>) {
    if (activation != Activation::kRelu) {
      const Vector<Acc> gate =
          activation == Activation::kSilu ? z : z * (Acc(kGeluLinear) + Acc(kGeluCubic) * z * z);
      return z / (Acc(1) + exponential(-gate));
    }
  }
  return relu(z);
}

template <class Result, class Acc>
void apply_epilogue_as(Store<Acc> job) {
  constexpr int kWidth = kLanes<Acc>;
  const Epilogue epilogue = *job.epilogue;
  const auto alpha = static_cast<Acc>(epilogue.alpha);
  const auto beta = static_cast<Acc>(epilogue.beta);
  const auto* c = static_cast<const Result*>(epilogue.c);
  auto* result = static_cast<Result*>(epilogue.result);

  // The common case gets a loop of its own, which holds no calls and so keeps its registers.
  const bool rectify = epilogue.activation == Activation::kRelu;
  const bool simple = !c && (rectify || epilogue.activation == Activation::kNone);
  const int64_t whole = simple ? job.columns - job.columns % kWidth : 0;
  for (int64_t r = 0; r < job.rows; ++r) {
    const Acc* from = job.sums + r * job.sums_pitch;
    Result* to = result + job.first + job.result_rows[r];
    for (int64_t column = 0; column < whole; column += kWidth) {
      Vector<Acc> value = alpha * load(from + column);
      if (job.bias) value += load(job.bias + column);
      store(to + column, rectify ? relu(value) : value);
    }
  }

  for (int64_t r = 0; r < job.rows && whole < job.columns; ++r) {
    for (int64_t column = whole; column < job.columns; column += kWidth) {
      const int64_t at = job.first + job.result_rows[r] + column;
      const int64_t left = job.columns - column;
      Vector<Acc> value = alpha * load(job.sums + r * job.sums_pitch + column);
      if (job.bias) value += load(job.bias + column);
      if (left >= kWidth) {
        if (c) value += beta * load(c + at);
        store(result + at, activate<Acc>(epilogue.activation, value));
        continue;
      }
      Result tail[kWidth] = {};
      if (c) {
        copy_few<kWidth>(c + at, tail, left);
        value += beta * load(tail);
      }
      store(tail, activate<Acc>(epilogue.activation, value));
      copy_few<kWidth>(tail, result + at, left);
    }
  }
}

template <class Acc>
void apply_epilogue(const Store<Acc>& job) {
  if constexpr (std::is_same_v<Acc, float>) {
    if (job.epilogue->type == DType::kBFloat16) return apply_epilogue_as<BFloat16>(job);
    if (job.epilogue->type == DType::kFloat16) return apply_epilogue_as<Float16>(job);
  }
  apply_epilogue_as<Acc>(job);
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
