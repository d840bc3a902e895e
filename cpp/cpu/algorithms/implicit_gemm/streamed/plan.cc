#include "cpu/algorithms/implicit_gemm/streamed/plan.h"

#include <algorithm>

#include "cpu/support/correlation.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kMaxShareRows = 1024;  // these and the shares are each added one by one
constexpr int64_t kMinShareRows = 32;

}  // namespace

std::string_view Streamed::refusal(const Problem& problem) {
  if (problem.type == DType::kInt8) return "it needs a float type";
  if (problem.groups > 1) return "it needs a single group";
  if (problem.output_pixels() > kMaxPositions) return "it needs at most 4 positions";
  const bool fits = problem.taps() * problem.group_inputs <= kMaxShareRows * kMaxSerialTerms / 2;
  return fits ? "" : "its sums are too long";
}

Streamed Streamed::cheapest(const Problem& problem, const Hardware& hardware) {
  const int64_t rows = problem.taps() * problem.group_inputs;
  const int64_t lanes = hardware.lanes(problem.type);
  const int64_t wanted =
      std::min({kItemsPerThread * hardware.threads, rows / kMinShareRows, kMaxSerialTerms / 2});
  return {rows, round_up(problem.group_outputs, lanes), lanes,
          std::max(wanted, ceil_div(rows, kMaxShareRows))};
}

Work Streamed::work(const Problem& problem) const {
  const double positions = real(problem.output_pixels());
  const double vectors = real(pitch) / real(lanes);
  const double terms =
      positions * real(Correlation(problem, false).live_taps() * problem.group_inputs);
  if (problem.pass == Pass::kWgrad) {
    // A row that is ragged or must be rounded is stored again, by the epilogue.
    const bool is_final =
        pitch == problem.group_outputs && problem.type == accumulator_of(problem.type);
    const double stored_rows = real(is_final ? rows : 2 * rows);
    return {.products = terms * vectors / 2,
            .filter = stored_rows * vectors,
            .bookkeeping = kSetupCycles + kTileCallCycles * stored_rows};
  }
  return {.products = (terms + 2 * positions * real(shares)) * vectors,
          .bookkeeping = kSetupCycles + 2 * kTileCallCycles * terms / kMaxCombined};
}

int64_t Streamed::scratch_elements(const Problem& problem, int threads) const {
  return pitch * (problem.pass == Pass::kWgrad ? threads : shares * problem.output_pixels());
}

std::string Streamed::describe() const {
  return "the filter's rows in place, in " + std::to_string(shares) + " shares";
}

}  // namespace jaxconv::cpu
