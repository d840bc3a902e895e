// Chooses an algorithm and its launch. A pure function of the problem and the device.
#pragma once

#include <array>
#include <string>

#include "candidate.h"
#include "problem.h"

namespace jaxconv::cuda {

struct Device {
  int multiprocessors;
};

inline constexpr int kDirectThreads = 256;

struct Plan {
  int64_t blocks = 0;
  int block_elements = kDirectThreads;  // of the result; in wgrad several threads share each
  int64_t splits = 1;                   // wgrad: ranges of pixels that are summed apart
  int64_t scratch_bytes = 0;
};

// The workspace to reserve per replica. It is fixed when a program is lowered, before the device
// and perhaps the batch are known, so it depends on the filter alone.
int64_t workspace_bytes(const Problem& problem);

// `workspace` is the bytes at hand for all replicas. Plans fit inside it, however small it is.
std::array<Candidate<Plan>, 1> candidates(const Problem& problem, const Device& device,
                                          int64_t workspace);

std::string describe(const Plan& plan);

}  // namespace jaxconv::cuda
