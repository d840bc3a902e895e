#include "cuda/runtime/run.h"

#include <string>
#include <tuple>

#include "core/recent.h"
#include "core/request.h"
#include "cuda/algorithms/algorithms.h"
#include "cuda/planning/instance.h"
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
    case Kernel::kDepthwisePatches: return depthwise_patches(job);
    case Kernel::kMaxPoolGradient: return max_pool_gradient(job);
    case Kernel::kProgram: return program(job);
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

struct Planned {
  Plan plan;
  std::string kernel;  // that must have been generated for it
};

// Planning takes longer than a small kernel runs.
const Planned& plan_for(const Problem& problem, std::string_view algorithm, int64_t workspace) {
  thread_local Recent<std::tuple<Problem, Device, int64_t, std::string>, Planned, BySizes> plans;
  const Device device = current_device();
  return plans.get({problem, device, workspace, std::string(algorithm)}, [&] {
    const Plan plan = choose(candidates(problem, device, workspace), algorithm).plan;
    return Planned{plan, problem.has_tail() ? instance_of(problem, plan).kernel : ""};
  });
}

}  // namespace

void run(const Call& call, const Tail* tail, std::string_view algorithm,
         std::span<uint8_t> workspace, Stream stream) {
  const auto& [plan, kernel] = plan_for(call.problem, algorithm, std::ssize(workspace));
  require(!tail || tail->code.kernel == kernel, "its code was generated for another kernel");
  if (!call.problem.empty()) {
    for (const void* array : std::initializer_list<const void*>{
             call.a, call.b, call.epilogue.c, call.epilogue.result, workspace.data()}) {
      require(reinterpret_cast<uintptr_t>(array) % kAccessBytes == 0,
              "arrays must be aligned to 16 bytes, as XLA's are");
    }
  }
  const Job job{call, plan, workspace.data(), stream, tail};
  enqueue_rounds(job);
  if (call.problem.tail_sums > 0) add_slots(job, current_device());
}

}  // namespace jaxconv::cuda
