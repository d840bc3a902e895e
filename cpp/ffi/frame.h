// What XLA hands to a handler, and what it gets back. Nothing in it can be trusted.
#pragma once

#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/request.h"
#include "xla/ffi/api/ffi.h"

namespace jaxconv {

namespace ffi = xla::ffi;

inline DType type_of(ffi::AnyBuffer buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return DType::kFloat32;
    case ffi::F64: return DType::kFloat64;
    case ffi::BF16: return DType::kBFloat16;
    case ffi::F16: return DType::kFloat16;
    case ffi::S8: return DType::kInt8;
    case ffi::S32: return DType::kInt32;
    default:
      throw std::invalid_argument(
          "arrays must be float32, float64, bfloat16, float16, int8 or int32");
  }
}

inline Extents shape_of(ffi::AnyBuffer buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().size()};
}

struct Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  static Frame of(const XLA_FFI_CallFrame& call) {
    return {{&call.args, 0}, {&call.rets, 0}, ffi::Dictionary(&call.attrs)};
  }

  ffi::AnyBuffer operand(size_t index) const {
    const auto buffer = operands.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), "an operand is missing");
    return *buffer;
  }

  ffi::AnyBuffer result(size_t index) const {
    auto buffer = results.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), "a result is missing");
    return **buffer;
  }

  template <class T>
  T get(std::string_view name) const {
    const ffi::ErrorOr<T> value = attributes.get<T>(name);
    if (value.has_value()) return *value;
    throw std::invalid_argument("attribute '" + std::string(name) +
                                "': " + value.error().message());
  }

  Extents per_axis(std::string_view name) const {
    const auto values = get<ffi::Span<const int64_t>>(name);
    return {values.begin(), values.size()};
  }
};

// No exception may cross the FFI.
template <class Body>
ffi::Error guarded(const Body& body) {
  const std::string prefix = "jaxconv: ";
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(prefix + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, prefix + "out of memory for scratch space"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(prefix + error.what());
  }
}

}  // namespace jaxconv
