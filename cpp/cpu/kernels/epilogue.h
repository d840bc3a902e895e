// The whole epilogue, a vector at a time. See Store.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/nonlinearity.h"
#include "cpu/kernels/rescale.h"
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
  // The vectors of one column stay in registers. Those that are missing change no bit of a sum.
  const auto finish_column = [&](int64_t first_row, int64_t end_row, int64_t column,
                                 const auto& move) __attribute__((always_inline)) {
    const auto vector_or = [&](const Acc* row, Acc neutral) {
      return row ? load(row + column) : broadcast(neutral);
    };
    const Vector<Acc> centre = vector_or(job.per_channel.centre, 0);
    const Vector<Acc> scale = vector_or(job.per_channel.scale, 1);
    const Vector<Acc> bias = vector_or(job.per_channel.bias, static_cast<Acc>(-0.0));
    for (int64_t r = first_row; r < end_row; ++r) {
      const Vector<Acc> sums = alpha * load(job.sums + r * job.sums_pitch + column);
      move(job.first + job.result_rows[r] + column, (sums - centre) * scale + bias);
    }
  };
  const Rescaling* const given = job.per_channel.rescaling;
  const Rescaling rescaling = given ? *given : Rescaling{};
  const auto put = [&](Vector<Acc> value, int64_t column, const Result* addend, Result* to)
                       __attribute__((always_inline)) {
                         if (c) value += beta * load(addend);
                         Vector<Acc> finished[1][1] = {{apply(kActivation, value, epilogue.leak)}};
                         if constexpr (std::is_integral_v<Acc>) {
                           if (given) rescale(finished, rescaling, job.per_channel.first + column);
                         }
                         store(to, finished[0][0]);
                       };

  constexpr int64_t kRows = 8;  // whose lines then stay in L1, whatever their pitch
  const int64_t ragged = job.columns % kWidth;
  const int64_t whole = job.columns - ragged;
  const Result* const addends = c ? c : result;
  for (int64_t row = 0; row < job.rows; row += kRows) {
    const int64_t end = row + kRows < job.rows ? row + kRows : job.rows;
    for (int64_t column = 0; column < whole; column += kWidth) {
      finish_column(row, end, column,
                    [&](int64_t at, Vector<Acc> value) __attribute__((always_inline)) {
                      put(value, column, addends + at, result + at);
                    });
    }
    if (ragged == 0) continue;
    finish_column(row, end, whole,
                  [&](int64_t at, Vector<Acc> value) __attribute__((always_inline)) {
                    using Last = Bits<Result, kWidth>;
                    Result last[kWidth];
                    write(last, c ? read_first<Last>(c + at, ragged) : Last{});
                    put(value, whole, last, last);
                    write_first(result + at, read<Last>(last), ragged);
                  });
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
    if (job.epilogue->type == DType::kInt8) return apply_epilogue_as<int8_t>(job);
  }
  apply_epilogue_as<Acc>(job);
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
