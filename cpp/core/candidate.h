// A planner answers with a candidate per algorithm and tile. Dispatch and `explain` both read that
// list.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace jaxconv {

template <class Plan>
struct Candidate {
  std::string_view algorithm;
  std::string_view refusal = {};  // why it cannot run the problem; empty if it can
  double cycles = 0;              // an estimate, good only for ranking
  Plan plan{};
  std::string variant = {};    // tells apart the candidates of one algorithm
  bool automatic = true;       // whether "auto" may pick it
  bool is_substitute = false;  // whether another algorithm's kernel runs under this name

  std::string full_name() const {
    return std::string(algorithm) + (variant.empty() ? "" : "/" + variant);
  }

  // "mma" names every variant, and "mma/128x64" one of them.
  bool is_named(std::string_view name) const {
    const size_t slash = name.find('/');
    return name.substr(0, slash) == algorithm &&
           (slash == std::string_view::npos || name.substr(slash + 1) == variant);
  }
};

// The cheapest candidate that can run, or the one that `algorithm` insists on.
template <class Candidates>
auto choose(const Candidates& candidates, std::string_view algorithm) {
  const typename Candidates::value_type* best = nullptr;
  for (const auto& candidate : candidates) {
    const bool wanted = algorithm == "auto" ? candidate.automatic : candidate.is_named(algorithm);
    if (wanted && candidate.refusal.empty() && (!best || candidate.cycles < best->cycles)) {
      best = &candidate;
    }
  }
  if (best) return *best;
  std::string message = "algorithm '" + std::string(algorithm) + "' cannot run this; these can:";
  for (const auto& candidate : candidates) {
    if (candidate.refusal.empty()) message.append(" ").append(candidate.full_name());
  }
  throw std::invalid_argument(message);
}

}  // namespace jaxconv
