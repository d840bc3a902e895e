#include "cuda/runtime/run.h"

#include <string>
#include <tuple>

#include "core/recent.h"
#include "core/request.h"
#include "cuda/algorithms/algorithms.h"
#include "cuda/algorithms/pooling/max_pool.h"
#include "cuda/planning/tiles.h"
#include "cuda/runtime/device.h"

namespace jaxconv::cuda {
namespace {

void enqueue(const Job& job) {
  const bool is_wgrad = job.call.problem.pass == Pass::kWgrad;
  switch (job.plan.kernel) {
    case Kernel::kNone: return;
    case Kernel::kDirect: return direct(job);
    case Kernel::kImplicitGemm: return implicit_gemm(job);
    case Kernel::kMma: return mma(job);
    case Kernel::kWgmma: return wgmma(job);
    case Kernel::kMmaHalo: return is_wgrad ? mma_halo_wgrad(job) : mma_halo(job);
    case Kernel::kDepthwiseStrips: return is_wgrad ? depthwise_wgrad(job) : depthwise(job);
    case Kernel::kDepthwiseHalo: return depthwise_halo(job);
    case Kernel::kMaxPoolGradient: return max_pool_gradient(job);
  }
}

void enqueue_rounds(const Job& job) {
  if (!job.plan.splits.need_workspace()) return enqueue(job);
  Job partial = job;
  Epilogue& epilogue = partial.call.epilogue;
  epilogue = {.result = job.workspace, .type = accumulator_of(job.call.problem.type)};
  for (; partial.round < job.plan.splits.rounds; ++partial.round) {
    enqueue(partial);
    epilogue.c = job.workspace;
    epilogue.beta = 1;
  }
  add_splits(job);
}

// Planning takes longer than a small kernel runs.
Plan plan_for(const Problem& problem, std::string_view algorithm, int64_t workspace) {
  thread_local Recent<std::tuple<Problem, Device, int64_t, std::string>, Plan, BySizes> plans;
  const Device device = current_device();
  return plans.get({problem, device, workspace, std::string(algorithm)},
                   [&] { return choose(candidates(problem, device, workspace), algorithm).plan; });
}

void run_job(const Job& job) {
  const Call& call = job.call;
  if (!call.problem.empty()) {
    for (const void* array : std::initializer_list<const void*>{
             call.a, call.b, call.epilogue.c, call.epilogue.result, job.workspace}) {
      require(reinterpret_cast<uintptr_t>(array) % kAccessBytes == 0,
              "arrays must be aligned to 16 bytes, as XLA's are");
    }
  }
  enqueue_rounds(job);
  if (call.problem.tail_sums > 0) add_slots(job, current_device());
}

}  // namespace

void run(const Call& call, const Tail& tail, std::string_view algorithm,
         std::span<uint8_t> workspace, Stream stream) {
  const Plan plan = plan_for(call.problem, algorithm, std::ssize(workspace));
  run_job({call, plan, workspace.data(), stream, tail});
}

void run_max_pool_gradient(const Call& call, const Tail& tail, std::span<uint8_t> workspace,
                           Stream stream) {
  const Candidate<Plan> only = plan_max_pool_gradient(call.problem);
  if (!only.refusal.empty()) throw std::invalid_argument(std::string(only.refusal));
  require(workspace_used(call.problem, only.plan) <= std::ssize(workspace),
          "the workspace is too small");
  run_job({call, only.plan, workspace.data(), stream, tail});
}

}  // namespace jaxconv::cuda
