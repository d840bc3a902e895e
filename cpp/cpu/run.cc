#include "cpu/run.h"

#include <unistd.h>

#include <algorithm>

#include "cpu/algorithms.h"

namespace jaxconv::cpu {
namespace {

// Bounded, since a virtual machine may report nothing, or a cache that many cores share.
int64_t l2_bytes() {
  constexpr int64_t kLeast = 512 << 10;
  constexpr int64_t kMost = 1 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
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
  epilogue.bias =
      advanced(epilogue.bias, n * problem.result_channels(), accumulator_of(problem.type));
  epilogue.c = advanced(epilogue.c, n * problem.result_size(), epilogue.type);
  epilogue.result = advanced(epilogue.result, n * problem.result_size(), epilogue.type);
  return call;
}

void run_replica(const Call& call, const Plan& plan, const KernelSet& set, const Pool& pool) {
  if (!plan.tiling) return direct(call, pool);
  const auto tiled = [&](const auto& kernels) {
    if (call.problem.pass == Pass::kWgrad)
      return filter_gradient(call, *plan.tiling, kernels, pool);
    correlate(call, *plan.tiling, kernels, pool);
  };
  switch (accumulator_of(call.problem.type)) {
    case DType::kFloat64: return tiled(set.float64);
    case DType::kInt32: return tiled(set.int32);
    default: return tiled(set.float32);
  }
}

}  // namespace

Hardware this_hardware(const Isa& isa, int threads) {
  static const int64_t l2 = l2_bytes();
  return {isa.kernels->vector_bytes, isa.kernels->registers, threads, l2};
}

void run(const Call& call, std::string_view algorithm, const Pool& pool) {
  const Isa& isa = current_isa();
  const int64_t replicas = call.problem.replicas;
  auto chosen = choose(candidates(call.problem, this_hardware(isa, pool.threads)), algorithm);
  if (call.problem.result_size() == 0) return;

  // Many replicas, or small ones, are better shared out whole.
  const bool whole = replicas > chosen.plan.threads &&
                     (chosen.plan.threads < pool.threads || replicas >= 4 * int64_t{pool.threads});
  const Pool alone;
  const Pool inner = whole ? alone : Pool{chosen.plan.threads, pool.schedule};
  if (whole) chosen = choose(candidates(call.problem, this_hardware(isa, 1)), algorithm);
  parallel_for(whole ? pool : alone, replicas, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      run_replica(nth_replica(call, n), chosen.plan, *isa.kernels, inner);
    }
  });
}

}  // namespace jaxconv::cpu
