// A planner answers with one candidate per algorithm. Dispatch and `explain` both read that list.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace jaxconv {

template <class Plan>
struct Candidate {
  std::string_view algorithm;
  std::string_view refusal;  // why it cannot run the problem; empty if it can
  double cycles = 0;         // an estimate, good only for ranking
  Plan plan{};
};

// The cheapest candidate that can run, or the one that `algorithm` insists on.
template <class Candidates>
auto choose(const Candidates& candidates, std::string_view algorithm) {
  const typename Candidates::value_type* best = nullptr;
  for (const auto& candidate : candidates) {
    const bool wanted = algorithm == "auto" || algorithm == candidate.algorithm;
    if (wanted && candidate.refusal.empty() && (!best || candidate.cycles < best->cycles)) {
      best = &candidate;
    }
  }
  if (best) return *best;
  std::string message = "algorithm '" + std::string(algorithm) + "' cannot run this; these can:";
  for (const auto& candidate : candidates) {
    if (candidate.refusal.empty()) message.append(" ").append(candidate.algorithm);
  }
  throw std::invalid_argument(message);
}

}  // namespace jaxconv
