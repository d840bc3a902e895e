// Neighbouring channels that move in one access, and the epilogue on them.
#pragma once

#include <ptx.cuh>

#include "scalar.h"

namespace jaxconv::cuda {

template <class T, int kCount>
struct Pack {
  T at[kCount];
};

// 16-bit values stay in pairs until they are widened, or the compiler spends time on prising
// them apart.
template <class T, int kCount>
inline constexpr bool kInPairs = sizeof(T) == 2 && kCount % 2 == 0;

template <class T, int kCount>
using Stored =
    std::conditional_t<kInPairs<T, kCount>, Pack<uint32_t, (kCount + 1) / 2>, Pack<T, kCount>>;

template <class T, int kCount>
JAXCONV_DEVICE Pack<Accumulator<T>, kCount> widened(Stored<T, kCount> stored) {
  Pack<Accumulator<T>, kCount> wide;
  JAXCONV_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kInPairs<T, kCount>) {
      wide.at[i] = widen_half<T>(stored.at[i / 2], i % 2 == 1);
    } else {
      wide.at[i] = to_accumulator(stored.at[i]);
    }
  }
  return wide;
}

// Zeros unless `valid`.
template <int kCount, class T>
JAXCONV_DEVICE Pack<Accumulator<T>, kCount> load_pack(const T* from, bool valid = true) {
  Stored<T, kCount> stored{};
  if (valid) stored = load<Stored<T, kCount>>(from);
  return widened<T, kCount>(stored);
}

template <class Result, bool kActivates, class Acc, int kCount>
JAXCONV_DEVICE void store_pack_as(const Epilogue& epilogue, int64_t index,
                                  Pack<Acc, kCount> value) {
  if (epilogue.c) {
    const auto c = load_pack<kCount>(static_cast<const Result*>(epilogue.c) + index);
    JAXCONV_UNROLL
    for (int i = 0; i < kCount; ++i) value.at[i] += Acc(epilogue.beta) * c.at[i];
  }
  if (kActivates && epilogue.activation != Activation::kNone) {
    JAXCONV_UNROLL
    for (Acc& each : value.at) each = activate(epilogue.activation, each);
  }
  Pack<Result, kCount> result;
  JAXCONV_UNROLL
  for (int i = 0; i < kCount; ++i) result.at[i] = from_accumulator<Result>(value.at[i]);
  store(static_cast<Result*>(epilogue.result) + index, result);
}

// Finishes the sums for the result's elements from `index`, and the bias's from `channel`.
// wgrad has no bias and no activation, and leaves out their code with kActivates.
template <class T, bool kActivates = true, int kCount>
JAXCONV_DEVICE void finish_pack(const Epilogue& epilogue, int64_t index, int64_t channel,
                                Pack<Accumulator<T>, kCount> sums) {
  using Acc = Accumulator<T>;
  const auto alpha = Acc(epilogue.alpha);
  const auto* bias = kActivates ? static_cast<const Acc*>(epilogue.bias) : nullptr;
  JAXCONV_UNROLL
  for (int i = 0; i < kCount; ++i) sums.at[i] = alpha * sums.at[i] + (bias ? bias[channel + i] : 0);
  if constexpr (sizeof(T) == 2) {
    if (epilogue.type != DType::kFloat32)
      return store_pack_as<T, kActivates>(epilogue, index, sums);
  }
  store_pack_as<Acc, kActivates>(epilogue, index, sums);
}

}  // namespace jaxconv::cuda
