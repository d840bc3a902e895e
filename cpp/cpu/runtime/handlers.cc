#include "cpu/runtime/handlers.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <utility>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/operations.h"
#include "cpu/runtime/preparation.h"
#include "cpu/runtime/run.h"
#include "ffi/decode.h"
#include "ffi/decode_causal.h"
#include "ffi/decode_logical.h"
#include "ffi/decode_pooling.h"
#include "ffi/decode_program.h"
#include "ffi/legacy/normalization.h"

namespace jaxconv::cpu {
namespace {

std::atomic<int> most_threads = INT_MAX;

// Each of these decodes one kind of call, and runs it.

template <Pass kPass, auto kOptionsOf>
void convolve(const Pool& pool, const Frame& frame) {
  const bool has_moments = frame.results.size() == 2;
  require(frame.results.size() == 1 || has_moments,
          "there must be one result, and perhaps its moments");
  const auto [call, algorithm, insists] = decode(kPass, frame, kOptionsOf(frame), kActivationNames);
  const auto moments =
      has_moments ? decode_result_moments(frame, call.problem) : std::vector<Program>{};
  run(call, algorithm, insists, pool);
  for (const Program& program : moments) run_program(program, pool);
}

std::span<std::byte> bytes_in(ffi::AnyBuffer buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes()};
}

template <Pass kPass>
void convolve_with_tail(const Pool& pool, const Frame& frame) {
  const auto others = static_cast<size_t>(frame.get<int64_t>("tail_operands"));
  const bool is_prepared = frame.get<bool>("is_prepared");
  const bool has_tail = frame.get<bool>("has_tail");
  Options options = options_of(frame);
  options.other_operands = others + is_prepared;
  options.taps_last = frame.get<bool>("taps_last");
  options.has_tail = has_tail;
  auto [call, algorithm, insists] = decode(kPass, frame, options, kActivationNames);
  const size_t first = frame.operands.size() - others;
  const Program tail = has_tail ? decode_tail_program(frame, first, call.problem) : Program{};
  if (has_tail) call.epilogue.tail = &tail;
  std::shared_ptr<HeldForm> held;
  if (is_prepared) {
    const std::span<const std::byte> form = bytes_in(frame.operand(first - 1));
    if (form.size() == kDigestBytes)
      held = find_form({reinterpret_cast<const char*>(form.data()), form.size()});
    adopt(call, held ? held->content() : form, algorithm, pool.threads);
  }
  run(call, algorithm, insists, pool);
}

void prepare_filter(const Pool& pool, const Frame& frame) {
  const auto algorithm = frame.get<std::string_view>("algorithm");
  prepare(decode_preparation(frame), algorithm, bytes_in(frame.result(0)), pool);
}

void interpret(const Pool& pool, const Frame& frame) { run_program(decode_program(frame), pool); }

template <auto kDecode>
void normalize(const Pool& pool, const Frame& frame) {
  for (const Program& program : kDecode(frame)) run_program(program, pool);
}

void combine(const Pool& pool, const Frame& frame) { logical(decode_logical(frame), pool); }

template <bool kIsGradient>
void pool_maxima(const Pool& pool, const Frame& frame) {
  (kIsGradient ? max_pool_gradient : max_pool)(decode_max_pool(frame, kIsGradient), pool);
}

template <bool kIsGradient>
void filter_stream(const Pool& pool, const Frame& frame) {
  causal(decode_causal(frame, kIsGradient), pool);
}

// So that `explain` plans for the threads that a handler will have.
void count_threads(const Pool& pool, const Frame& frame) {
  const ffi::AnyBuffer count = frame.result(0);
  require(count.element_type() == ffi::S32 && count.element_count() == 1,
          "the result must be one int32");
  *count.typed_data<int32_t>() = pool.threads;
}

template <auto kRun>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* call_frame) {
  const auto body = [](ffi::ThreadPool threads, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, ffi::Dictionary attributes) {
    const Pool pool{std::clamp(static_cast<int>(threads.num_threads()), 1, most_threads.load()),
                    [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
    return guarded([&] { kRun(pool, {operands, results, attributes}); });
  };
  static auto* const handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(body)
                                   .release();
  return handler->Call(call_frame);
}

}  // namespace

void limit_threads(int most) { most_threads = std::max(most, 1); }

std::vector<Target> targets() {
  std::vector<Target> all{{"logical", 1, handle<combine>},
                          {"prepare", 1, handle<prepare_filter>},
                          {"program", 1, handle<interpret>},
                          {"fused_fprop", 1, handle<convolve_with_tail<Pass::kFprop>>},
                          {"fused_dgrad", 1, handle<convolve_with_tail<Pass::kDgrad>>},
                          {"moments", 1, handle<normalize<decode_moments>>},
                          {"affine", 1, handle<normalize<decode_affine>>},
                          {"affine_gradient", 1, handle<normalize<decode_affine_gradient>>},
                          {"max_pool", 1, handle<pool_maxima<false>>},
                          {"max_pool_gradient", 1, handle<pool_maxima<true>>},
                          {"causal", 1, handle<filter_stream<false>>},
                          {"causal_gradient", 1, handle<filter_stream<true>>},
                          {"threads", 1, handle<count_threads>}};
  add_passes(all, []<Pass kPass, auto kOptionsOf>(std::string_view name, int version) {
    return Target{name, version, handle<convolve<kPass, kOptionsOf>>};
  });
  return all;
}

}  // namespace jaxconv::cpu
