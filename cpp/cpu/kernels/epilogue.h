// The whole epilogue, a vector at a time. See Store.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/nonlinearity.h"
#include "cpu/kernels/vector.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// The activation is a constant, so that the loop holds no other's code and keeps its registers.
template <class Result, Activation kActivation, class Acc>
void apply_epilogue_with(const Store<Acc>& description) {
  constexpr int kWidth = kLanes<Acc>;
  const Store<Acc> job = description;  // a copy cannot alias the stores
  const Epilogue epilogue = *job.epilogue;
  const auto alpha = static_cast<Acc>(epilogue.alpha);
  const auto beta = static_cast<Acc>(epilogue.beta);
  const auto* c = static_cast<const Result*>(epilogue.c);
  auto* result = static_cast<Result*>(epilogue.result);
  const auto finish = [&](int64_t r, int64_t column, const Result* addend,
                          Result* to) __attribute__((always_inline)) {
    const Vector<Acc> sums = alpha * load(job.sums + r * job.sums_pitch + column);
    Vector<Acc> value = normalised(sums, job.per_channel, column);
    if constexpr (std::is_integral_v<Result> == std::is_integral_v<Acc>) {
      if (c) value += beta * load(addend);
    }
    store(to, apply(kActivation, value));
  };

  const int64_t ragged = job.columns % kWidth;
  const int64_t whole = job.columns - ragged;
  for (int64_t r = 0; r < job.rows; ++r) {
    const int64_t first = job.first + job.result_rows[r];
    const Result* addend = (c ? c : result) + first;
    for (int64_t at = 0; at < whole; at += kWidth) finish(r, at, addend + at, result + first + at);
  }
  for (int64_t r = 0; r < job.rows && ragged > 0; ++r) {
    const int64_t first = job.first + job.result_rows[r] + whole;
    Result tail[kWidth] = {};
    if (c) copy_few<kWidth>(c + first, tail, ragged);
    finish(r, whole, tail, tail);
    copy_few<kWidth>(tail, result + first, ragged);
  }
}

template <class Result, int kIndex = 0, class Acc>
void apply_epilogue_as(const Store<Acc>& job) {
  constexpr auto kActivation = static_cast<Activation>(kIndex);
  constexpr auto kLast = std::is_integral_v<Acc> ? Activation::kRelu : Activation::kGeluExact;
  if constexpr (kActivation != kLast) {
    if (job.epilogue->activation != kActivation) {
      return apply_epilogue_as<Result, kIndex + 1>(job);
    }
  }
  apply_epilogue_with<Result, kActivation>(job);
}

template <class Acc>
void apply_epilogue(const Store<Acc>& job) {
  if constexpr (std::is_same_v<Acc, float>) {
    if (job.epilogue->type == DType::kBFloat16) return apply_epilogue_as<BFloat16>(job);
    if (job.epilogue->type == DType::kFloat16) return apply_epilogue_as<Float16>(job);
  }
  if constexpr (std::is_integral_v<Acc>) {
    if (job.epilogue->type == DType::kFloat32) return apply_epilogue_as<float>(job);
  }
  apply_epilogue_as<Acc>(job);
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
