#include "cuda/handlers.h"

#include "cuda/run.h"
#include "handler.h"

#ifdef JAXCONV_EMULATED
#include "stream_binding.h"
#endif

namespace jaxconv::cuda {
namespace {

template <Pass kPass>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands,
                  ffi::Result<ffi::AnyBuffer> result, ffi::ResultBuffer<ffi::U8> workspace,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    const auto [call, algorithm] = decode(kPass, operands, *result, attributes);
    run(call, algorithm, {workspace->typed_data(), workspace->size_bytes()}, stream);
  });
}

auto signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>()
      .Ret<ffi::Buffer<ffi::U8>>()
      .Attrs();
}

constexpr ffi::Traits kCapturable = ffi::Traits::kCmdBufferCompatible;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxconv_cuda_fprop, handle<Pass::kFprop>, signature(), {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxconv_cuda_dgrad, handle<Pass::kDgrad>, signature(), {kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxconv_cuda_wgrad, handle<Pass::kWgrad>, signature(), {kCapturable});

}  // namespace jaxconv::cuda
