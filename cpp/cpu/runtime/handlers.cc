#include "cpu/runtime/handlers.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/operations.h"
#include "cpu/runtime/pass_site.h"
#include "cpu/runtime/preparation.h"
#include "ffi/decode.h"
#include "ffi/decode_causal.h"
#include "ffi/decode_concatenation.h"
#include "ffi/decode_logical.h"
#include "ffi/decode_pooling.h"
#include "ffi/decode_program.h"
#include "ffi/legacy/normalization.h"
#include "ffi/sites.h"

namespace jaxconv::cpu {
namespace {

std::atomic<int> most_threads = INT_MAX;

// Each of these decodes one kind of call, and runs it.

template <Pass kPass, auto kOptionsOf>
PassSite decode_pass(const Frame& frame) {
  require(frame.results.size() == 1 || frame.results.size() == 2,
          "there must be one result, and perhaps its moments");
  return PassSite(decode(kPass, frame, kOptionsOf(frame), kActivationNames));
}

template <Pass kPass, auto kOptionsOf>
void convolve(const Pool& pool, const XLA_FFI_CallFrame& call) {
  PassSite& site = decoded_once<decode_pass<kPass, kOptionsOf>>(call);
  const auto moments = call.rets.size == 2 ? decode_result_moments(Frame::of(call), site.problem())
                                           : std::vector<Program>{};
  site.run(pool);
  for (const Program& program : moments) run_program(program, pool);
}

std::span<std::byte> bytes_in(ffi::AnyBuffer buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes()};
}

template <Pass kPass, Extra kExtra>
PassSite decode_fused(const Frame& frame) {
  return PassSite::fused(kPass, kExtra, frame);
}

template <Pass kPass, Extra kExtra = Extra::kNone>
void convolve_with_tail(const Pool& pool, const XLA_FFI_CallFrame& call) {
  decoded_once<decode_fused<kPass, kExtra>>(call).run(pool);
}

void prepare_filter(const Pool& pool, const XLA_FFI_CallFrame& call) {
  const Frame frame = Frame::of(call);
  const auto algorithm = frame.get<std::string_view>("algorithm");
  prepare(decode_preparation(frame), algorithm, bytes_in(frame.result(0)), pool);
}

void interpret(const Pool& pool, const XLA_FFI_CallFrame& call) {
  run_program(decoded_once<decode_program>(call), pool);
}

template <auto kDecode>
void normalize(const Pool& pool, const XLA_FFI_CallFrame& call) {
  for (const Program& program : kDecode(Frame::of(call))) run_program(program, pool);
}

void combine(const Pool& pool, const XLA_FFI_CallFrame& call) {
  logical(decode_logical(Frame::of(call)), pool);
}

void join_channels(const Pool& pool, const XLA_FFI_CallFrame& call) {
  concatenate(decoded_once<decode_concatenation>(call), pool);
}

template <auto kDecode, bool kIsGradient>
auto decode_either(const Frame& frame) {
  return kDecode(frame, kIsGradient);
}

void pool_maxima(const Pool& pool, const XLA_FFI_CallFrame& call) {
  max_pool(decoded_once<decode_either<decode_max_pool, false>>(call), pool);
}

void spread_to_maxima(const Pool& pool, const XLA_FFI_CallFrame& call) {
  max_pool_gradient(decoded_once<decode_either<decode_max_pool, true>>(call), nullptr, pool);
}

void spread_with_tail(const Pool& pool, const XLA_FFI_CallFrame& call) {
  const FusedMaxPool& job = decoded_once<decode_fused_max_pool_gradient>(call);
  max_pool_gradient(job.head, &job.tail, pool);
}

template <bool kIsGradient>
void filter_stream(const Pool& pool, const XLA_FFI_CallFrame& call) {
  causal(decoded_once<decode_either<decode_causal, kIsGradient>>(call), pool);
}

// So that `explain` plans for the threads that a handler will have.
void count_threads(const Pool& pool, const XLA_FFI_CallFrame& call) {
  const ffi::AnyBuffer count = Frame::of(call).result(0);
  require(count.element_type() == ffi::S32 && count.element_count() == 1,
          "the result must be one int32");
  *count.typed_data<int32_t>() = pool.threads;
}

template <auto kRun>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* call_frame) {
  // The binding checks the call and finds the threads, but has no way to hand on the call itself.
  static thread_local const XLA_FFI_CallFrame* current = nullptr;
  const auto body = [](ffi::ThreadPool threads, ffi::RemainingArgs, ffi::RemainingRets,
                       ffi::Dictionary) {
    const Pool pool{std::clamp(static_cast<int>(threads.num_threads()), 1, most_threads.load()),
                    [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
    return guarded([&] { kRun(pool, *current); });
  };
  static auto* const handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(body)
                                   .release();
  current = call_frame;
  return handler->Call(call_frame);
}

}  // namespace

void limit_threads(int most) { most_threads = std::max(most, 1); }

std::vector<Target> targets() {
  std::vector<Target> all{
      {"logical", 1, handle<combine>},
      {"prepare", 1, handle<prepare_filter>},
      {"program", 1, handle<interpret>},
      {"fused_fprop", 1, handle<convolve_with_tail<Pass::kFprop>>},
      {"fused_dgrad", 1, handle<convolve_with_tail<Pass::kDgrad>>},
      {"fused_wgrad", 1, handle<convolve_with_tail<Pass::kWgrad>>},
      {"cached_fprop", 1, handle<convolve_with_tail<Pass::kFprop, Extra::kFront>>},
      {"cached_wgrad", 1, handle<convolve_with_tail<Pass::kWgrad, Extra::kFront>>},
      {"filled_fprop", 1, handle<convolve_with_tail<Pass::kFprop, Extra::kFill>>},
      {"centred_fprop", 1, handle<convolve_with_tail<Pass::kFprop, Extra::kZeroPoint>>},
      {"moments", 1, handle<normalize<decode_moments>>},
      {"affine", 1, handle<normalize<decode_affine>>},
      {"affine_gradient", 1, handle<normalize<decode_affine_gradient>>},
      {"max_pool", 1, handle<pool_maxima>},
      {"max_pool_gradient", 1, handle<spread_to_maxima>},
      {"fused_max_pool_gradient", 1, handle<spread_with_tail>},
      {"concatenate", 1, handle<join_channels>},
      {"causal", 1, handle<filter_stream<false>>},
      {"causal_gradient", 1, handle<filter_stream<true>>},
      {"threads", 1, handle<count_threads>}};
  add_passes(all, []<Pass kPass, auto kOptionsOf>(std::string_view name, int version) {
    return Target{name, version, handle<convolve<kPass, kOptionsOf>>};
  });
  return all;
}

}  // namespace jaxconv::cpu
