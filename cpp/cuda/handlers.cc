#include "cuda/handlers.h"

#include "cuda/kernels/kernels.h"
#include "cuda/run.h"
#include "handler.h"
#include "logical_handler.h"
#include "request.h"

#ifdef JAXCONV_EMULATED
#include "stream_binding.h"
#endif

namespace jaxconv::cuda {
namespace {

ffi::AnyBuffer nth_result(ffi::RemainingRets results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "a result is missing");
  return **buffer;
}

// Each of these decodes one kind of call, and enqueues it.

template <Pass kPass>
void convolve(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
              ffi::Dictionary attributes) {
  require(results.size() == 2, "the results must be an array and the workspace");
  const ffi::AnyBuffer workspace = nth_result(results, 1);
  require(workspace.element_type() == ffi::U8, "the workspace must be of type uint8");
  const auto [call, algorithm] = decode(kPass, operands, nth_result(results, 0), attributes);
  run(call, algorithm, {static_cast<uint8_t*>(workspace.untyped_data()), workspace.size_bytes()},
      stream);
}

void combine(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
             ffi::Dictionary attributes) {
  require(results.size() == 1, "there must be one result");
  logical(decode_logical(operands, nth_result(results, 0), attributes), stream);
}

// The operands only place it in the program.
void stamp(Stream stream, ffi::RemainingArgs /*operands*/, ffi::RemainingRets results,
           ffi::Dictionary attributes) {
  constexpr int64_t kMaxDelay = 1'000'000'000;
  const ffi::AnyBuffer time = nth_result(results, 0);
  const auto delay = attribute<int64_t>(attributes, "delay");
  require(time.size_bytes() == sizeof(uint64_t), "the result must have 8 bytes");
  require(delay >= 0 && delay <= kMaxDelay, "the delay must be from 0 to 10^9 nanoseconds");
  read_clock(static_cast<uint64_t*>(time.untyped_data()), delay, stream);
}

template <auto kEnqueue, ffi::ExecutionStage kStage,
          bool kOnlyLoads = kStage == ffi::ExecutionStage::kInitialize>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  const auto body = [](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       ffi::Dictionary attributes) {
    return guarded([&] { kEnqueue({stream, kOnlyLoads}, operands, results, attributes); });
  };
  static auto* const handler = ffi::Ffi::Bind<kStage>()
                                   .template Ctx<ffi::PlatformStream<cudaStream_t>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(body, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

template <auto kEnqueue>
constexpr Stages kStagesOf{handle<kEnqueue, ffi::ExecutionStage::kInitialize>,
                           handle<kEnqueue, ffi::ExecutionStage::kExecute>};

}  // namespace

const Stages kFprop = kStagesOf<convolve<Pass::kFprop>>;
const Stages kDgrad = kStagesOf<convolve<Pass::kDgrad>>;
const Stages kWgrad = kStagesOf<convolve<Pass::kWgrad>>;
const Stages kLogical = kStagesOf<combine>;
const Stages kClock = kStagesOf<stamp>;

#ifdef JAXCONV_EMULATED
XLA_FFI_Handler* const emulated_load_fprop =
    handle<convolve<Pass::kFprop>, ffi::ExecutionStage::kExecute, true>;
#endif

}  // namespace jaxconv::cuda
