// What the plans of all kernels share. Costs are in cycles of one multiprocessor.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cuda/planning/plan.h"
#include "cuda/planning/tail_plan.h"

namespace jaxconv::cuda {

inline constexpr int64_t kMaxWorkspace = int64_t{32} << 20;
inline constexpr int64_t kMaxPartials = 1 << 15;

// Tensor cores truncate as they add, so a running sum loses up to 1e-8 of its size per term.
inline constexpr int64_t kMaxDepth = 1 << 16;          // fprop and dgrad refuse longer sums
inline constexpr int64_t kMaxRunningPixels = 1 << 15;  // wgrad takes longer ones in rounds

inline constexpr double kL2BytesPerCycle = 40;
inline constexpr double kMemoryLatency = 800;

inline double real(int64_t value) { return static_cast<double>(value); }

int64_t partial_bytes(const Problem& problem);  // of one replica's partial sum in wgrad

struct Planner {
  const Problem& problem;
  const Device& device;
  int64_t workspace;

  bool is_wgrad() const { return problem.pass == Pass::kWgrad; }
  int64_t element_bytes() const { return bytes_of(problem.type); }
  int64_t blocks_to_fill(int64_t resident) const { return resident * device.multiprocessors; }
  int64_t resident_blocks(int64_t shared_bytes, int64_t most) const;
  double multiplies_per_cycle(Engine engine) const;
  double memory_cycles() const;  // to move each array once

  // Why no kernel but the direct one, or none on tensor cores, can run this; empty if one can.
  std::string_view tuned_refusal() const;
  std::string_view tensor_core_refusal() const;

  // Gives wgrad up to `count` splits of `sharers` partial sums, as far as the workspace has room,
  // and then the rounds that keep running sums short. One that had every pixel would have `terms`.
  void split(Plan& plan, int64_t count, int64_t sharers, int64_t terms) const;
  int64_t partials_that_fit() const;

  // For kernels whose threads work alone. Too few of them cannot hide the latency of their loads.
  double over_threads(const Plan& plan, double instructions, double loads) const;

  // Adds the launches, the partial sums and the memory's own limit to a kernel's cycles.
  Candidate<Plan> finished(std::string_view algorithm, const Plan& plan, double cycles) const;
};

inline bool is_better(const Candidate<Plan>& candidate, const Candidate<Plan>& best) {
  return candidate.refusal.empty() && (!best.refusal.empty() || candidate.cycles < best.cycles);
}

Candidate<Plan> plan_direct(const Planner& planner);
Candidate<Plan> plan_strips(const Planner& planner);
Candidate<Plan> plan_gemm(const Planner& planner, int tile);
Candidate<Plan> plan_mma_halo(const Planner& planner);
Candidate<Plan> plan_depthwise_halo(const Planner& planner);
Candidate<Plan> plan_patches(const Planner& planner);
Candidate<Plan> plan_max_pool_gradient(const Planner& planner);
Candidate<Plan> plan_program(const Planner& planner);

// The same wgmma tile, whose results the copy engine stores; nothing if it cannot.
std::optional<Candidate<Plan>> with_boxed_stores(const Planner& planner, Candidate<Plan> candidate);

}  // namespace jaxconv::cuda
