#include "cuda/runtime/handlers.h"

#include "cuda/algorithms/algorithms.h"
#include "cuda/algorithms/causal/causal.h"
#include "cuda/runtime/run.h"
#include "ffi/decode.h"
#include "ffi/decode_causal.h"
#include "ffi/decode_logical.h"
#include "ffi/decode_pooling.h"
#include "ffi/decode_tail.h"

#ifdef JAXCONV_EMULATED
#include "stream_binding.h"
#endif

namespace jaxconv::cuda {
namespace {

std::span<uint8_t> workspace_of(const Frame& frame) {
  const ffi::AnyBuffer workspace = frame.result(frame.results.size() - 1);
  require(workspace.element_type() == ffi::U8, "the workspace must be of type uint8");
  return {static_cast<uint8_t*>(workspace.untyped_data()), workspace.size_bytes()};
}

DecodedCall decode_pass(Pass pass, const Frame& frame, const Options& options) {
  const DecodedCall decoded = decode(pass, frame, options, kCudaActivationNames);
  const Problem& problem = decoded.call.problem;
  require(problem.pads_with_zeros(), "the CUDA kernels pad only with zeros");
  require(!decoded.call.epilogue.scale, "the CUDA kernels take no scale");
  require(!problem.channels_first, "the CUDA kernels need the channels last");
  require(!problem.transposed_filter, "the CUDA kernels take no transposed filter");
  return decoded;
}

// Each of these decodes one kind of call, and enqueues it.

template <Pass kPass, auto kOptionsOf>
void convolve(Stream stream, const Frame& frame) {
  require(frame.results.size() == 2, "the results must be an array and the workspace");
  const std::span<uint8_t> workspace = workspace_of(frame);
  const auto [call, algorithm, insists] = decode_pass(kPass, frame, kOptionsOf(frame));
  run(call, {}, algorithm, workspace, stream);
}

template <Pass kPass>
void convolve_with_tail(Stream stream, const Frame& frame) {
  Options options = options_of(frame);
  options.other_operands = count_tail_operands(frame);
  auto [call, algorithm, insists] = decode_pass(kPass, frame, options);
  const Epilogue& epilogue = call.epilogue;
  require(epilogue.is_simple() && !epilogue.bias && epilogue.activation == Activation::kNone,
          "a pass with a tail has no other epilogue");
  const Tail tail = decode_tail(frame, call.problem);
  run(call, tail, algorithm, workspace_of(frame), stream);
}

void unpool_with_tail(Stream stream, const Frame& frame) {
  Call call{decode_windows(frame, true),
            frame.operand(1).untyped_data(),
            frame.operand(0).untyped_data(),
            {.result = frame.result(0).untyped_data()}};
  const Tail tail = decode_tail(frame, call.problem);
  run_max_pool_gradient(call, tail, workspace_of(frame), stream);
}

void combine(Stream stream, const Frame& frame) { logical(decode_logical(frame), stream); }

template <bool kIsGradient>
void filter_stream(Stream stream, const Frame& frame) {
  causal(decode_causal(frame, kIsGradient), stream);
}

// The operands only place it in the program.
void stamp(Stream stream, const Frame& frame) {
  constexpr int64_t kMaxDelay = 1'000'000'000;
  const ffi::AnyBuffer time = frame.result(0);
  const auto delay = frame.get<int64_t>("delay");
  require(time.size_bytes() == sizeof(uint64_t), "the result must have 8 bytes");
  require(delay >= 0 && delay <= kMaxDelay, "the delay must be from 0 to 10^9 nanoseconds");
  read_clock(static_cast<uint64_t*>(time.untyped_data()), delay, stream);
}

template <auto kEnqueue, ffi::ExecutionStage kStage,
          bool kOnlyLoads = kStage == ffi::ExecutionStage::kInitialize>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  const auto body = [](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       ffi::Dictionary attributes) {
    return guarded([&] { kEnqueue({stream, kOnlyLoads}, {operands, results, attributes}); });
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
Target target(std::string_view operation, int version) {
  return {operation, version, handle<kEnqueue, ffi::ExecutionStage::kExecute>,
          handle<kEnqueue, ffi::ExecutionStage::kInitialize>};
}

}  // namespace

std::vector<Target> targets() {
  std::vector<Target> all{target<combine>("logical", 1),
                          target<stamp>("clock", 1),
                          target<filter_stream<false>>("causal", 1),
                          target<filter_stream<true>>("causal_gradient", 1),
                          target<convolve_with_tail<Pass::kFprop>>("tailed_fprop", 1),
                          target<convolve_with_tail<Pass::kDgrad>>("tailed_dgrad", 1),
                          target<unpool_with_tail>("tailed_max_pool_gradient", 1)};
  add_passes(all, []<Pass kPass, auto kOptionsOf>(std::string_view name, int version) {
    return target<convolve<kPass, kOptionsOf>>(name, version);
  });
  return all;
}

#ifdef JAXCONV_EMULATED
XLA_FFI_Handler* const emulated_load_fprop =
    handle<convolve<Pass::kFprop, options_of>, ffi::ExecutionStage::kExecute, true>;
#endif

}  // namespace jaxconv::cuda
