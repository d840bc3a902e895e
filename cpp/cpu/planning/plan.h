// Lists the algorithms that can run a problem, each with its plan and cost. A pure function of the
// problem and the hardware.
#pragma once

#include <array>
#include <string>
#include <variant>
#include <vector>

#include "core/candidate.h"
#include "core/facts.h"
#include "core/problem.h"
#include "cpu/algorithms/depthwise/rows/plan.h"
#include "cpu/algorithms/depthwise/sliding/plan.h"
#include "cpu/algorithms/im2col/plan.h"
#include "cpu/algorithms/implicit_gemm/plan.h"
#include "cpu/algorithms/implicit_gemm/streamed/plan.h"
#include "cpu/algorithms/winograd/plan.h"
#include "cpu/support/costs.h"

namespace jaxconv::cpu {

struct Direct {
  static std::string describe() { return "one sum per element"; }
};

struct Plan {
  std::variant<Direct, Tiling, Winograd, Sliding, AlongRows, Col2im, Streamed> method;
  int threads = 1;
  bool wakes = false;         // see Pool
  int64_t scratch_bytes = 0;  // over all threads
  int64_t items = 1;          // that the threads share out
  Work work = {};
  double busy_cycles = 0;      // of all threads, without their waits
  bool reads_borders = false;  // other than zeros

  // For a problem that `is_prepared`: the size of the filter's form, which is zero if the method
  // has none, and all that its layout depends on beyond the problem.
  int64_t prepared_bytes = 0;
  std::array<int64_t, 16> stamp = {};

  template <class... Methods>
  bool is_any_of() const {
    return (std::holds_alternative<Methods>(method) || ...);
  }

  bool is_on_amx() const {
    const auto* tiling = std::get_if<Tiling>(&method);
    return tiling && tiling->on_amx;
  }

  // These pack the filter, so they can read it in either order.
  bool reads_transposed_filter() const { return is_any_of<Tiling, Winograd>(); }

  // These copy or transform x a frame at a time, so its first frames may lie apart.
  bool reads_a_front() const {
    const auto* tiling = std::get_if<Tiling>(&method);
    return tiling ? !tiling->in_place && tiling->correlation.taps > 1 : is_any_of<Winograd>();
  }

  // These hand each pixel to a tail once, while it is still in cache. Others leave it for later.
  bool runs_a_tail() const {
    const auto* sliding = std::get_if<Sliding>(&method);
    return sliding ? !sliding->blocks_overlap() : is_any_of<Tiling, Winograd>();
  }
};

// For one replica. Where the channels are first, there is only the one that can read them so.
std::vector<Candidate<Plan>> candidates(const Problem& problem, const Hardware& hardware);

std::string describe(const Plan& plan);
Facts facts(const Plan& plan);

}  // namespace jaxconv::cpu
