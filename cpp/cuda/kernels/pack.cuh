// Neighbouring channels that move in one access.
#pragma once

#include <ptx.cuh>

#include "core/scalar.h"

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

template <class T, class Acc, int kCount>
JAXCONV_DEVICE Stored<T, kCount> narrowed(const Pack<Acc, kCount>& wide) {
  Stored<T, kCount> stored;
  JAXCONV_UNROLL
  for (int i = 0; i < kCount; i += kInPairs<T, kCount> ? 2 : 1) {
    if constexpr (kInPairs<T, kCount>) {
      stored.at[i / 2] = narrow_pair<T>(wide.at[i], wide.at[i + 1]);
    } else {
      stored.at[i] = from_accumulator<T>(wide.at[i]);
    }
  }
  return stored;
}

template <class T, class Acc, int kCount>
JAXCONV_DEVICE void store_pack(T* to, const Pack<Acc, kCount>& wide) {
  store(to, narrowed<T>(wide));
}

// To the nearest value of that type.
template <class T>
JAXCONV_DEVICE float rounded(float value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return reinterpret<float>(narrow_pair<T>(0, value));  // A zero beside it needs no widening.
  } else {
    return to_accumulator(from_accumulator<T>(value));
  }
}

}  // namespace jaxconv::cuda
