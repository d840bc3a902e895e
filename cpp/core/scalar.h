// Element types, long sums and the epilogue, one element at a time, on the host or the device.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/float16.h"
#include "core/problem.h"

namespace jaxconv {

template <class T>
using Accumulator = decltype(widen(T{}));

// Calls `body` with a value of the C++ type that stands for an operand type.
template <class Body>
void with_operand_type(DType type, const Body& body) {
  switch (type) {
    case DType::kFloat64: return body(double{});
    case DType::kBFloat16: return body(BFloat16{});
    case DType::kFloat16: return body(Float16{});
    case DType::kInt8: return body(int8_t{});
    default: return body(float{});
  }
}

// Three levels of partial sums keep float32 accurate over billions of terms.
template <class Acc>
class LongSum {
 public:
  JAXCONV_SHARED void add(Acc term) {
    recent_ += term;
    if (++count_ % 0x100 != 0) return;
    middle_ += recent_;
    recent_ = 0;
    if (count_ % 0x10000 != 0) return;
    oldest_ += middle_;
    middle_ = 0;
  }
  JAXCONV_SHARED Acc total() const { return recent_ + middle_ + oldest_; }

 private:
  Acc recent_ = 0;
  Acc middle_ = 0;
  Acc oldest_ = 0;
  uint32_t count_ = 0;
};

template <class Acc>
JAXCONV_SHARED Acc activate(Activation activation, Acc z) {
  if (activation == Activation::kRelu) return z < 0 ? Acc{0} : z;  // NaN stays
  if constexpr (std::is_floating_point_v<Acc>) {
    if (activation == Activation::kNone) return z;
    const Acc gate =
        activation == Activation::kSilu ? z : z * (Acc(kGeluLinear) + Acc(kGeluCubic) * z * z);
    z /= 1 + std::exp(-gate);
  }
  return z;
}

template <class T>
JAXCONV_SHARED T narrow(Accumulator<T> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(encode_bfloat16<uint32_t>(value))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {static_cast<uint16_t>(encode_float16<uint32_t>(value))};
  } else {
    return static_cast<T>(value);
  }
}

template <class Result, class Acc>
JAXCONV_SHARED void store_as(const Epilogue& epilogue, int64_t index, Acc value) {
  if (epilogue.c)
    value += Acc(epilogue.beta) * widen(static_cast<const Result*>(epilogue.c)[index]);
  static_cast<Result*>(epilogue.result)[index] =
      narrow<Result>(activate(epilogue.activation, value));
}

// Applies the epilogue to the sum for element `index` of the result, counted over all replicas.
template <class T>
JAXCONV_SHARED void finish_element(const Call& call, int64_t index, Accumulator<T> sum) {
  using Acc = Accumulator<T>;
  const Epilogue& epilogue = call.epilogue;
  Acc value = Acc(epilogue.alpha) * sum;
  if (epilogue.bias) {
    const int64_t channels = call.problem.result_channels();
    const int64_t replica = index / call.problem.result_size();
    value += static_cast<const Acc*>(epilogue.bias)[replica * channels + index % channels];
  }
  if constexpr (sizeof(T) == 2) {
    if (epilogue.type != DType::kFloat32) return store_as<T>(epilogue, index, value);
  }
  store_as<Acc>(epilogue, index, value);
}

}  // namespace jaxconv
