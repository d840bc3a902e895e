// Launches the kernels that exist only as generated code.
#include "core/request.h"
#include "cuda/algorithms/algorithms.h"
#include "cuda/algorithms/causal/causal.h"
#include "cuda/algorithms/causal/runs.cuh"
#include "cuda/algorithms/depthwise/patches.cuh"
#include "cuda/algorithms/pooling/max_pool.cuh"
#include "cuda/algorithms/program/program.cuh"

namespace jaxconv::cuda {
namespace {

// A thread's channels, or zero if its accesses would not be aligned. The gradient has registers for
// only half as many.
int run_channels(const Causal& job, bool is_gradient) {
  const int64_t bytes = bytes_of(job.type);
  if (job.channels_first) return job.steps * bytes % kAccessBytes == 0;
  const int width = aligned_channels(job.channels, narrow((is_gradient ? 4 : 8) / bytes));
  return width * bytes >= 4 ? width : 0;
}

}  // namespace

Instance instance_of(const Causal& job, bool has_ids, bool is_gradient) {
  using std::to_string;
  constexpr int64_t kMostRunTaps = 8;
  const int width = run_channels(job, is_gradient);
  const bool is_short = job.dilation == 1 && job.taps <= kMostRunTaps;
  if (width == 0 || !is_short || greater(job.steps, job.channels) > kMaxExtent / 8) return {};
  const auto truth = [](bool holds) { return holds ? "true" : "false"; };
  const std::string activation = "Activation(" + to_string(static_cast<int>(job.activation)) + ")";
  const std::string run =
      specialised("CausalRun", {name_of(job.type), to_string(width), truth(job.channels_first),
                                to_string(job.taps), activation, truth(has_ids)});
  return {"causal/runs.cuh", specialised("CausalRuns", {run, truth(is_gradient)})};
}

void causal(const Causal& job, const Generated& code, Stream stream) {
  if (job.samples == 0) return;
  const bool is_gradient = job.dy != nullptr;
  require(code.kernel == instance_of(job, job.ids != nullptr, is_gradient).kernel,
          "its code was generated for another kernel");
  const int columns = kRunUnits * run_channels(job, is_gradient);
  const int64_t blocks = job.samples * job.bands * ceil_div(job.channels, columns);
  require(blocks <= INT32_MAX, "x has too many samples for one launch");
  const int64_t scratch = is_gradient ? (job.taps + 1) * kBandRuns * columns * 4 : 0;
  launch(code, 0, {blocks, kThreads, scratch, stream}, &job);
}

void depthwise_patches(const Job& job) {
  const Problem& problem = job.call.problem;
  const PatchParams params{.source = job.call.a,
                           .w = job.call.b,
                           .source_size = problem.a_size(),
                           .filter_size = problem.shares_filter ? 0 : problem.w_size(),
                           .reverses_taps = problem.flip != (problem.pass == Pass::kDgrad),
                           .layout = PatchLayout(problem),
                           .slots = Divisor(job.plan.slots)};
  launch_generated(job, {job.plan.blocks, kPatchThreads, job.plan.shared_bytes, job.stream},
                   params);
}

void max_pool_gradient(const Job& job) {
  const Problem& problem = job.call.problem;
  const Geometry geometry(problem, TapOrder::kAsStored);
  const UnpoolParams spreading{.dy = job.call.a,
                               .winners = static_cast<uint32_t*>(job.workspace),
                               .geometry = geometry,
                               .quads = Divisor(problem.groups / kQuad),
                               .batch = Divisor(problem.batch),
                               .slabs = Slabs(problem.groups, kQuad),
                               .slots = Divisor(job.plan.slots),
                               .phases = Divisor(geometry.phases)};
  Problem pooling = problem;
  pooling.pass = Pass::kFprop;
  pooling.batch *= problem.replicas;
  UnpoolParams picking = spreading;
  picking.geometry = Geometry(pooling, TapOrder::kAsStored);
  launch_generated(job, {ceil_div(pooling.y_size() / kQuad, kThreads), kThreads, 0, job.stream},
                   picking, 1);
  launch_generated(job, {job.plan.blocks, kThreads, job.plan.shared_bytes, job.stream}, spreading);
}

void program(const Job& job) {
  const Problem& problem = job.call.problem;
  const LoneTailParams params{.slabs = Slabs(problem.groups, job.plan.shape),
                              .slots = Divisor(job.plan.slots),
                              .pixels = narrow(problem.output_pixels())};
  launch_generated(job, {job.plan.blocks, kThreads, job.plan.shared_bytes, job.stream}, params);
}

}  // namespace jaxconv::cuda
