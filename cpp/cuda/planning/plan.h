// Chooses an algorithm and its launch. A pure function of the problem and the device.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/candidate.h"
#include "core/problem.h"
#include "cuda/planning/halo.h"

namespace jaxconv::cuda {

inline constexpr int kAmpere = 80;
inline constexpr int kHopper = 90;

struct Device {
  int compute_capability;  // 90 for 9.0
  int multiprocessors;
  int shared_bytes;  // the most that a block can have

  bool operator==(const Device&) const = default;
};

enum class Kernel : uint8_t {
  kNone,
  kDirect,
  kImplicitGemm,
  kMma,
  kWgmma,
  kMmaHalo,
  kDepthwiseStrips,
  kDepthwiseHalo,
  kDepthwisePatches,
  kMaxPoolGradient,
  kProgram,
};

// wgrad sums ranges of its pixels apart, into the workspace. A second kernel adds them in order.
struct Splits {
  int64_t count = 1;    // ranges that one launch takes, in blocks of their own
  int64_t sharers = 1;  // partial sums that a block leaves for its range
  int64_t rounds = 1;   // launches, each adding to the partial sums, so that no running sum is long
  int adder_width = 0;  // elements per block of the second kernel

  int64_t partials() const { return count * sharers; }
  bool need_workspace() const { return partials() * rounds > 1; }
};

struct Plan {
  Kernel kernel = Kernel::kNone;
  int shape = 0;  // an index into kGemmTiles or kUnits, or else a width in elements
  HaloTile halo = {};
  Splits splits = {};
  int64_t blocks = 0;
  int64_t tiles = 0;  // of a GEMM: one per block, unless its blocks are persistent
  int64_t shared_bytes = 0;
  int64_t scratch_bytes = 0;
  bool stores_boxes = false;  // whether wgmma leaves a plain result to the copy engine
  int64_t slots = 0;          // a tail's partial sums, which follow the scratch in the workspace
  std::string_view substitution = {};  // why this kernel stands in for the one that was named
};

// The workspace to reserve per replica. It is fixed when a program is lowered, before the device
// and perhaps the batch are known, so it depends on neither.
int64_t workspace_bytes(const Problem& problem, int64_t replicas);

// What a plan needs of it.
int64_t workspace_used(const Problem& problem, const Plan& plan);

// How many sums a block of the kernel that adds partial sums takes.
int adder_width(int64_t elements, int64_t partials, const Device& device);

// `workspace` is the bytes at hand for all replicas. Plans fit inside it, however small it is.
std::vector<Candidate<Plan>> candidates(const Problem& problem, const Device& device,
                                        int64_t workspace);

// No kernel can take fewer cycles than moving each array once, or than the card's fastest
// multiplier.
double roofline_cycles(const Problem& problem, const Device& device);

std::string describe(const Plan& plan);

}  // namespace jaxconv::cuda
