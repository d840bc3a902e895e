// Chooses an algorithm and its tiling. A pure function of the problem and the hardware.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "candidate.h"
#include "cpu/tiling.h"
#include "problem.h"

namespace jaxconv::cpu {

struct Hardware {
  int vector_bytes;
  int registers;
  int threads;
  int64_t l2_bytes;  // per core
};

struct Plan {
  std::optional<Tiling> tiling;  // none for the direct kernel
  int threads = 1;
  int64_t scratch_bytes = 0;  // over all threads
};

// direct, implicit_gemm and depthwise, for one replica.
std::array<Candidate<Plan>, 3> candidates(const Problem& problem, const Hardware& hardware);

std::string describe(const Plan& plan);

}  // namespace jaxconv::cpu
