// XLA's CPU back end has no stream to give a handler, so an emulated one gets a null stream.
#pragma once

#include "cuda_runtime.h"
#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;

  // NOLINTNEXTLINE(readability-identifier-naming): XLA's name
  static std::optional<Type> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*,
                                    DiagnosticEngine&) {
    return Type{};
  }
};
