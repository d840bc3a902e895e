// The CUDA algorithms. They only enqueue work: no allocation and no synchronisation.
//
// Each runs all replicas in one launch. With several partial sums, the result is
// [partial][replica][w].
#pragma once

#include "core/logical.h"
#include "core/problem.h"
#include "cuda/planning/plan.h"
#include "cuda/planning/tail_plan.h"
#include "cuda/runtime/generated.h"
#include "cuda/runtime/launch.h"

namespace jaxconv::cuda {

// A kernel that was compiled with its tail, and the tail's arrays.
struct Tail {
  const Generated& code;
  TailParams params;
  float* sums;  // [sample][sum][channel]
};

struct Job {
  Call call;
  Plan plan;
  void* workspace;
  Stream stream;
  const Tail* tail = nullptr;
  int round = 0;

  float* tail_partials() const {
    return static_cast<float*>(workspace) + round_up(plan.scratch_bytes, kWorkspaceAlignment) / 4;
  }

  // Of wgrad's ranges: the first one of this round, and those of all rounds.
  int first_split() const { return static_cast<int>(round * plan.splits.count); }
  int all_splits() const { return static_cast<int>(plan.splits.rounds * plan.splits.count); }
};

inline Launch halo_launch(const Job& job) {
  return {job.plan.blocks, job.plan.halo.threads, job.plan.shared_bytes, job.stream};
}

template <class Params>
void launch_generated(const Job& job, const Launch& shape, const Params& params, int entry = 0) {
  TailParams arrays = job.tail->params;
  arrays.partials = job.tail_partials();
  launch(job.tail->code, entry, shape, &params, &arrays);
}

void direct(const Job& job);
void implicit_gemm(const Job& job);
void mma(const Job& job);
void wgmma(const Job& job);
void mma_halo(const Job& job);
void mma_halo_wgrad(const Job& job);
void depthwise(const Job& job);
void depthwise_wgrad(const Job& job);
void depthwise_halo(const Job& job);
void depthwise_patches(const Job& job);
void max_pool_gradient(const Job& job);  // whose operands are dy and x
void program(const Job& job);            // which has only a tail

// Adds the workspace's partial sums in a fixed order, and applies the call's epilogue.
void add_splits(const Job& job);
// Likewise for the slots of a tail's sums.
void add_slots(const Job& job, const Device& device);

void logical(const Logical& job, Stream stream);

// Holds the stream up for `delay` nanoseconds, and then stores the card's clock, in nanoseconds.
void read_clock(uint64_t* time, uint64_t delay, Stream stream);

// The compute capability that the current device's code was compiled for.
int compiled_capability();

}  // namespace jaxconv::cuda
