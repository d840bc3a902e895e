#include "cuda/runtime/handlers.h"

#include "cuda/algorithms/algorithms.h"
#include "cuda/algorithms/causal/causal.h"
#include "cuda/runtime/decode_tail.h"
#include "cuda/runtime/run.h"
#include "ffi/decode.h"
#include "ffi/decode_causal.h"
#include "ffi/decode_logical.h"
#include "ffi/sites.h"
#include "ffi/table.h"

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
  run(call, nullptr, algorithm, workspace, stream);
}

// No array need have the shape of the head's result, so the attributes give all three shapes.
Call decode_head(const Frame& frame) {
  const auto text = [&](std::string_view name) { return frame.get<std::string_view>(name); };
  const Problem plain =
      checked_problem(with_whole_geometry({.pass = named<Pass>("pass", text("pass"), kPassNames),
                                           .type = named<DType>("type", text("dtype"), kTypeNames),
                                           .x = frame.per_axis("x"),
                                           .w = frame.per_axis("w"),
                                           .y = frame.per_axis("y")},
                                          frame));
  require(plain.pads_with_zeros(), "the CUDA kernels pad only with zeros");
  Call call{with_tail(plain, tail_request(frame, text("head"))), nullptr, nullptr, {}};
  const Head head = call.problem.head;

  size_t count = 0;
  const auto next = [&](DType type, int64_t size) {
    const ffi::AnyBuffer buffer = frame.operand(count++);
    require(type_of(buffer) == type && static_cast<int64_t>(buffer.element_count()) == size,
            "the head's operands must have the types and sizes that the attributes give");
    return buffer.untyped_data();
  };
  const size_t operands = frame.operands.size() - frame.get<int64_t>("tail_operands");
  if (head == Head::kPass) {
    call.a = next(plain.type, plain.replicas * plain.a_size());
    call.b = next(plain.type, plain.replicas * plain.b_size());
    if (count < operands && plain.type == DType::kInt8 && plain.replicas == 1)
      call.epilogue.bias = next(DType::kInt32, plain.result_channels());
  } else if (head == Head::kMaxPoolGradient) {
    call.b = next(plain.type, plain.replicas * plain.x_size());
    call.a = next(plain.type, plain.replicas * plain.y_size());
  }
  require(count == operands, "there are more operands than the attributes call for");
  return call;
}

void run_generated(Stream stream, const Frame& frame) {
  const Call call = decode_head(frame);
  const Problem& problem = call.problem;
  Tail tail = decode_tail(frame, problem, problem.head == Head::kNothing ? 0 : 1);
  if (problem.head == Head::kMaxPoolGradient)
    tail.params.arrays[0] = {const_cast<void*>(call.b), problem.x_size()};
  run(call, &tail, frame.get<std::string_view>("algorithm"), workspace_of(frame), stream);
}

void combine(Stream stream, const Frame& frame) { logical(decode_logical(frame), stream); }

template <bool kIsGradient>
void filter_stream(Stream stream, const Frame& frame) {
  causal(decode_causal(frame, kIsGradient), stream);
}

template <bool kIsGradient>
void filter_generated(Stream stream, const Frame& frame) {
  causal(decode_causal(frame, kIsGradient), generated_code(frame), stream);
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
  const XLA_FFI_Extension_Base* const extension = frame->extension_start;
  const bool asks_for_metadata = extension && extension->type == XLA_FFI_Extension_Metadata;
  if (!kOnlyLoads || asks_for_metadata) return handler->Call(frame);

  // XLA initializes every call before every execution, even where it then replays a graph.
  thread_local Recent<std::string, bool> calls;
  thread_local std::string signature;
  int ordinal = 0;
  if (cudaGetDevice(&ordinal) != cudaSuccess) return handler->Call(frame);
  signature.assign(1, static_cast<char>(ordinal));
  append_signature(*frame, signature);
  bool& is_loaded = calls.get(signature, [] { return false; });
  if (is_loaded) return nullptr;
  XLA_FFI_Error* const error = handler->Call(frame);
  is_loaded = !error;
  return error;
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
                          target<filter_generated<false>>("generated_causal", 1),
                          target<filter_generated<true>>("generated_causal_gradient", 1)};
  // One handler has a name for each head, so that a profile or a count can tell them apart.
  for (const char* name :
       {"generated_fprop", "generated_dgrad", "generated_max_pool_gradient", "generated_program"})
    all.push_back(target<run_generated>(name, 1));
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
