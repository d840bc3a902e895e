#include "cpu/runtime/run.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>

#include "core/recent.h"
#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/operations.h"
#include "cpu/algorithms/winograd/exactness.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// Bounded, since a virtual machine may report nothing, or a cache that many cores share.
int64_t l2_bytes() {
  constexpr int64_t kLeast = 512 << 10;
#ifdef _SC_LEVEL2_CACHE_SIZE
  constexpr int64_t kMost = 1 << 20;
  return std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), kLeast, kMost);
#else
  return kLeast;
#endif
}

template <class Pointer>
Pointer advanced(Pointer pointer, int64_t count, DType type) {
  using Byte = std::conditional_t<std::is_same_v<Pointer, void*>, char, const char>;
  return pointer ? static_cast<Byte*>(pointer) + count * bytes_of(type) : nullptr;
}

Call nth_replica(Call call, int64_t n) {
  Problem& problem = call.problem;
  Epilogue& epilogue = call.epilogue;
  problem.replicas = 1;
  call.a = advanced(call.a, n * problem.a_size(), problem.type);
  call.b = advanced(call.b, n * problem.b_size(), problem.type);
  for (const void** each : {&epilogue.scale, &epilogue.bias, &epilogue.centre}) {
    *each = advanced(*each, n * problem.result_channels(), accumulator_of(problem.type));
  }
  epilogue.c = advanced(epilogue.c, n * problem.result_size(), epilogue.type);
  epilogue.result = advanced(epilogue.result, n * problem.result_size(), epilogue.type);
  return call;
}

// It is this thread's, whose memory serves from call to call.
const Program& nth_replica(const Program& all, int64_t n, int64_t replicas) {
  thread_local Program program;
  program = all;
  program.samples /= replicas;
  for (Array& array : program.arrays) array.data = array.sample(n * program.samples);
  return program;
}

template <class Method, class Acc>
void run_method(const Call& call, const Method& method, const Kernels<Acc>& kernels,
                const Pool& pool) {
  constexpr bool kNeedsFloats =
      std::is_same_v<Method, Winograd> || std::is_same_v<Method, Streamed>;
  if constexpr (std::is_same_v<Method, Direct>) {
    direct(call, kernels, pool);
  } else if constexpr (kNeedsFloats && std::is_integral_v<Acc>) {
    throw std::logic_error("a floating-point kernel was planned for integers");
  } else {
    constexpr bool kSlidesBytes = std::is_same_v<Method, Sliding> && std::is_integral_v<Acc>;
    if constexpr (!std::is_same_v<Method, Col2im> && !kSlidesBytes) {
      if (call.problem.pass == Pass::kWgrad) return filter_gradient(call, method, kernels, pool);
    }
    correlate(call, method, kernels, pool);
  }
}

bool sums_over_channels(const Program& program) {
  return std::ranges::count(program.code, Op::kSumChannels, &Instruction::op) > 0;
}

// Gives the call all of x in one array, which lives as long as the result does.
Memory join_front(Call& call) {
  const Problem& problem = call.problem;
  const int64_t sample = problem.x_size() / problem.batch * bytes_of(problem.type);
  const int64_t apart = sample / problem.axes[0].input * call.front.frames;
  Memory joined = allocate(problem.batch * sample);
  auto* next = static_cast<char*>(joined.get());
  for (int64_t n = 0; n < problem.batch; ++n) {
    next = std::copy_n(static_cast<const char*>(call.front.data) + n * apart, apart, next);
    next =
        std::copy_n(static_cast<const char*>(call.a) + n * (sample - apart), sample - apart, next);
  }
  call.a = joined.get();
  call.front = {};
  return joined;
}

// A zero point adds the same to all sums of a channel, so the call's bias loses that. The new bias
// lives as long as the result does.
AlignedArray<int32_t> centre(Call& call, const Kernels<int32_t>& kernels, const Pool& pool) {
  const Problem& problem = call.problem;
  const int64_t outputs = problem.outputs();
  const auto* const given = static_cast<const int32_t*>(call.epilogue.bias);
  const int8_t zero = *static_cast<const int8_t*>(call.fill.value);
  AlignedArray<int32_t> bias(outputs);
  parallel_for(pool.for_streaming(problem.w_size() / 4), ceil_div(outputs, kLineBytes),
               [&](int64_t begin, int64_t end) {
                 const Range own{begin * kLineBytes, std::min(end * kLineBytes, outputs)};
                 kernels.sum_columns(static_cast<const int8_t*>(call.b) + own.begin, outputs,
                                     problem.w_size() / outputs, own.size(),
                                     bias.data() + own.begin);
                 for (int64_t i = own.begin; i < own.end; ++i)
                   bias.data()[i] = (given ? given[i] : 0) - zero * bias.data()[i];
               });
  call.epilogue.bias = bias.data();
  return bias;
}

void run_replica(Call call, const Plan& plan, const Isa& isa, const Pool& all) {
  const Memory joined = call.front.frames > 0 && !plan.reads_a_front() ? join_front(call) : nullptr;
  const bool is_apart =
      call.epilogue.tail && (!plan.runs_a_tail() || sums_over_channels(*call.epilogue.tail));
  const Program* afterwards = is_apart ? std::exchange(call.epilogue.tail, nullptr) : nullptr;
  const Pool pool{plan.threads, all.schedule, plan.wakes};
  const auto bias =
      call.fill.is_subtracted ? centre(call, isa.kernels->int32, pool) : AlignedArray<int32_t>();
  std::visit(
      [&](const auto& method) {
        with_kernels(kernels_of(plan, isa), call.problem.type,
                     [&](const auto& kernels) { run_method(call, method, kernels, pool); });
      },
      plan.method);
  if (afterwards) run_program(*afterwards, all);
}

// Whether Winograd would break a promise, or be slow in keeping one.
bool should_give_way(const Call& call, const Winograd& plan, const KernelSet& kernels) {
  const Problem& problem = call.problem;
  if (!Winograd::stays_causal(problem) || needs_plain_sums(call)) return true;
  // Later frames must not decide how earlier ones are rounded.
  if (problem.pass == Pass::kWgrad || std::ranges::any_of(problem.axes, &Axis::is_causal))
    return false;
  return problem.type == DType::kFloat64 ? is_mostly_rough(call, plan, kernels.float64)
                                         : is_mostly_rough(call, plan, kernels.float32);
}

void run_plainly(Call call, const Isa& isa, int threads, const Pool& pool) {
  call.prepared = nullptr;
  call.problem.is_prepared = false;
  Problem plain = call.problem;
  plain.wants_plain_sums = true;
  run_replica(call, plan_for(plain, isa, threads, "auto"), isa, pool);
}

}  // namespace

// Planning takes longer than a tiny call, so the last plans are remembered. Any thread of XLA's
// pool may get a call, so they share them.
Plan plan_for(const Problem& problem, const Isa& isa, int threads, std::string_view algorithm) {
  using Key = std::tuple<Problem, const Isa*, int, std::string>;
  static auto* const mutex = new std::mutex;  // XLA's threads outlive this library's destructors
  static auto* const shared = new Recent<Key, Plan, BySizes>;
  thread_local Recent<Key, Plan, BySizes> own;
  const auto plan = [&] {
    const auto listed = candidates(problem, this_hardware(isa, threads));
    if (const std::string_view refusal = listed.front().refusal;
        problem.channels_first && !refusal.empty()) {
      throw std::invalid_argument("with the channels first, " + std::string(refusal));
    }
    const Candidate<Plan>& chosen = choose(listed, algorithm);
    return chosen.plan.is_on_amx() && !isa.is_amx_granted() ? choose(listed, "auto").plan
                                                            : chosen.plan;
  };
  const Key key{problem, &isa, threads, std::string(algorithm)};
  return own.get(key, [&] {
    const std::scoped_lock lock(*mutex);
    return shared->get(key, plan);
  });
}

const KernelSet& kernels_of(const Plan& plan, const Isa& isa) {
  const auto* sliding = std::get_if<Sliding>(&plan.method);
  return *(sliding && sliding->has_half_vectors ? isa.half_kernels : isa.kernels);
}

Hardware this_hardware(const Isa& isa, int threads) {
  static const int64_t l2 = l2_bytes();
  return {isa.kernels->vector_bytes,
          isa.kernels->registers,
          threads,
          l2,
          isa.has_pairs,
          isa.has_quads,
          isa.pair_cost,
          isa.fma_cost,
          isa.has_amx,
          isa.half_kernels ? isa.half_kernels->registers : 0,
          isa.splits_bytes};
}

void run(const Call& call, const Plan& plan, std::string_view algorithm, bool insists,
         const Pool& pool) {
  const Isa& isa = current_isa();
  const int64_t replicas = call.problem.replicas;
  if (call.problem.result_size() == 0) return;
  if (insists && algorithm == "amx" && !isa.is_amx_granted()) {
    throw std::runtime_error(
        "Linux refused this process the use of AMX, as it does if a thread has a small signal "
        "stack");
  }

  // Many replicas, or small ones, are better shared out whole.
  const int awoken = plan.wakes ? plan.threads : 1;
  const bool whole =
      replicas > awoken && (awoken < pool.threads || replicas >= 4 * int64_t{pool.threads});
  const int threads = whole ? 1 : pool.threads;
  const auto run_replicas = [&](const Pool& sharers, const Plan& chosen) {
    const Winograd* winograd = insists ? nullptr : std::get_if<Winograd>(&chosen.method);
    share_out(sharers, replicas, [&](const Share& share) {
      share.for_each([&](int64_t n) {
        Call replica = nth_replica(call, n);
        if (call.epilogue.tail && replicas > 1)
          replica.epilogue.tail = &nth_replica(*call.epilogue.tail, n, replicas);
        if (winograd && should_give_way(replica, *winograd, *isa.kernels)) {
          run_plainly(replica, isa, threads, pool);
        } else {
          run_replica(replica, chosen, isa, pool);
        }
      });
    });
  };
  whole ? run_replicas(pool, plan_for(call.problem, isa, threads, algorithm))
        : run_replicas(Pool{}, plan);
}

}  // namespace jaxconv::cpu
