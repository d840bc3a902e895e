#include "cpu/planning/plan.h"

#include <algorithm>
#include <span>
#include <utility>

namespace jaxconv::cpu {
namespace {

constexpr int64_t kMaxNarrowGroup = 8;
constexpr int64_t kMaxUnfoldedColumns = 8192;
constexpr double kMaxWindowElements = 1 << 17;
// Plain sums are exact on small integers, which is not worth giving up for microseconds. That does
// not hold beside a prepared filter, since a whole model may be served in 100 of them.
constexpr double kLeastWinogradGain = 50000;

// Of the cuts that are tried for many threads.
constexpr double kGrains[] = {4,    2,    1.4,  0.85, 0.7,   0.6, 0.5,  0.46,
                              0.42, 0.35, 0.25, 0.18, 0.125, 0.1, 0.08, 0.06};

// wgrad can move dy past x instead. Every pixel of x then meets every tap, if only through a zero,
// so this is right only if none of them is outside all windows: it might hold a NaN.
bool can_exchange_operands(const Problem& problem) {
  return std::ranges::all_of(problem.axes, [](const Axis& axis) {
    const int64_t reach = axis.output + axis.reach() - axis.pad;
    return axis.stride == 1 && axis.pad >= 0 && reach >= axis.input && axis.output >= axis.dilation;
  });
}

std::string_view narrow_refusal(const Problem& problem) {
  const bool narrow = problem.groups > 1 && problem.group_inputs <= kMaxNarrowGroup &&
                      problem.group_outputs <= kMaxNarrowGroup;
  if (problem.group_inputs == 1 || narrow) return "";
  return "it needs groups of one input channel, or several groups of at most 8 channels";
}

std::string_view packed_refusal(const Problem& problem) {
  const int64_t sources =
      problem.pass == Pass::kDgrad ? problem.group_outputs : problem.group_inputs;
  const bool fits = problem.pass == Pass::kWgrad || problem.groups == 1 ||
                    sources % packed_terms(problem.type) == 0;
  return fits ? "" : "it needs one group, or groups of whole 32-bit words";
}

std::string_view amx_refusal(const Problem& problem, const Hardware& hardware) {
  if (!hardware.has_amx) return "it needs a CPU with AMX";
  if (problem.type != DType::kBFloat16 && problem.type != DType::kInt8)
    return "it needs bfloat16 or int8";
  if (problem.taps() > kMaxSerialTerms) return "it needs at most 384 taps";
  if (problem.pass == Pass::kWgrad && problem.type == DType::kInt8)
    return "its wgrad needs bfloat16";
  return packed_refusal(problem);
}

std::string_view im2col_refusal(const Problem& problem) {
  double window = real(problem.inputs());
  for (const Axis& axis : problem.axes) window *= real(axis.reach() + 1);
  const bool fits =
      problem.taps() * problem.group_inputs <= kMaxUnfoldedColumns && window <= kMaxWindowElements;
  return fits ? "" : "it needs windows that fit the cache";
}

class Listing {
 public:
  Listing(const Problem& problem, const Hardware& hardware)
      : problem_(problem), hardware_(hardware) {
    const double cycles = 3 * problem.multiplies() + 40 * real(problem.result_size());
    const int threads = hardware.worth_using(cycles).threads;
    const Plan plan{Direct{}, threads, threads > 1, 0, problem.result_size()};
    candidates_.push_back({"direct", only_zeros(), cycles, plan});
  }

  // The refusal of an algorithm that cannot read other borders.
  std::string_view only_zeros() const {
    return problem_.pads_with_zeros() ? "" : "it needs the borders to be copied first";
  }

  // Plans once to learn how many threads the work is worth, and again if that is not all of them.
  template <class Method, class... Options>
  Candidate<Plan>& offer(std::string_view algorithm, const char* variant, std::string_view refusal,
                         const Options&... options) {
    if (problem_.rank > kTunedRank) refusal = "it needs a spatial rank of at most 3";
    Candidate<Plan> candidate = candidates_.front();  // an empty problem has nothing to tile
    candidate.algorithm = algorithm;
    candidate.variant = variant;
    candidate.refusal = refusal;
    if (refusal.empty() && !problem_.empty()) {
      Method method = Method::cheapest(problem_, hardware_, options...);
      const std::string_view kernel = *variant ? variant : algorithm;
      const Work rates = fitted_rates(hardware_, kernel, problem_.pass);
      const double estimate = work_of(method, kernel).cycles(rates);
      Hardware used = hardware_.worth_using(estimate);
      if (used.threads < hardware_.threads) method = Method::cheapest(problem_, used, options...);
      const auto cycles = [&](const Method& each) {
        const Work work = work_of(each, kernel);
        // Scratch memory that the threads share is written once and read once.
        const int64_t shared =
            2 * each.scratch_elements(problem_, 0) * bytes_of(accumulator_of(problem_.type));
        return work.cycles(rates) * used.stretch(each.items(problem_.pass)) +
               used.crowding_cycles(work.memory * kBytesPerCycle + real(shared));
      };
      for (const double grain :
           std::span(kGrains).first(used.has_many_threads() ? std::size(kGrains) : 0)) {
        Hardware other = used;
        other.grain = grain;
        const Method cut = Method::cheapest(problem_, other, options...);
        if (cycles(cut) < cycles(method)) method = cut;
      }
      candidate.cycles = cycles(method);
      // Less work still pays for a helper that is awake. The choice of a kernel cannot count on it.
      const bool wakes = used.threads > 1;
      if (!wakes && hardware_.threads > 1 && estimate >= kCyclesWorthAThread / 2) {
        used.threads = 2;
        method = Method::cheapest(problem_, used, options...);
      }
      const int64_t scratch = method.scratch_elements(problem_, used.threads);
      const int64_t items = method.items(problem_.pass);
      const Work work = work_of(method, kernel);
      candidate.plan = {method,
                        used.threads,
                        wakes,
                        scratch * bytes_of(accumulator_of(problem_.type)),
                        items,
                        work,
                        work.cycles(rates),
                        !problem_.pads_with_zeros()};
    }
    return candidates_.emplace_back(std::move(candidate));
  }

  std::vector<Candidate<Plan>> take() { return std::move(candidates_); }

 private:
  Work work_of(const auto& method, std::string_view kernel) const {
    Work work = method.work(problem_);
    work.products *= hardware_.fma_cost * (kernel == "pairs" ? hardware_.pair_cost : 1);
    // Taps that meet only padding are not read.
    const Correlation forward(problem_, false);
    const int64_t taps = problem_.pass == Pass::kWgrad ? forward.taps : forward.live_taps();
    const double elements =
        real(problem_.x_size()) + real(taps * forward.tap_pitch) + real(problem_.y_size());
    work.memory = elements * real(bytes_of(problem_.type)) / kBytesPerCycle;
    return work;
  }

  const Problem& problem_;
  const Hardware& hardware_;
  std::vector<Candidate<Plan>> candidates_;
};

void offer_rows(Listing& listing, const Problem& problem, const Hardware& hardware) {
  const bool planar = problem.channels_first;
  listing.offer<AlongRows>(problem.group_inputs == 1 ? "depthwise" : "implicit_gemm", "rows",
                           AlongRows::refusal(problem, hardware, planar), planar);
}

// Adapts the candidates that can read a transposed filter, and refuses the others.
void transpose_filter(std::vector<Candidate<Plan>>& listed, const Problem& problem) {
  const auto transpose = [&](auto& method) {
    if constexpr (requires { method.correlation; }) method.correlation.transpose_filter(problem);
  };
  for (Candidate<Plan>& each : listed) {
    const auto* tiling = std::get_if<Tiling>(&each.plan.method);
    const bool is_unstaged = problem.taps_last && tiling && tiling->lanes != Lanes::kOutputs;
    if (each.plan.reads_transposed_filter() && !is_unstaged) {
      std::visit(transpose, each.plan.method);
    } else if (each.refusal.empty()) {
      each.refusal = "it needs the filter to be transposed first";
    }
  }
}

void describe_prepared_form(Plan& plan, const Problem& problem) {
  constexpr int64_t kVersion = 2;  // of the layouts
  int64_t elements = 0;
  if (const auto* tiling = std::get_if<Tiling>(&plan.method)) {
    elements = tiling->packed_filter_size();
    plan.stamp = {kVersion,        tiling->lane_count, static_cast<int64_t>(tiling->lanes),
                  tiling->unfolds, tiling->vectors,    tiling->slice,
                  tiling->on_amx,  tiling->may_halve};
  } else if (const auto* sliding = std::get_if<Sliding>(&plan.method)) {
    elements = sliding->only_scales(problem) ? 0 : sliding->vectors() * sliding->filter_pitch();
    plan.stamp = {kVersion, -sliding->lanes, sliding->has_four_rows ? sliding->lines : 0};
  } else if (const auto* winograd = std::get_if<Winograd>(&plan.method)) {
    const Coordinates& tile = winograd->tile;
    elements = problem.groups * winograd->filter_size(bytes_of(accumulator_of(problem.type)));
    plan.stamp = {-kVersion,
                  winograd->gemm.lanes,
                  winograd->gemm.vectors,
                  winograd->slice,
                  winograd->block,
                  tile[1],
                  tile[2],
                  tile[3]};
  }
  if (elements == 0) return;
  plan.prepared_bytes =
      int64_t{sizeof plan.stamp} + elements * bytes_of(accumulator_of(problem.type));
}

}  // namespace

std::vector<Candidate<Plan>> candidates(const Problem& problem, const Hardware& hardware) {
  using Form = Tiling::Form;
  const bool dgrad = problem.pass == Pass::kDgrad;
  const bool wgrad = problem.pass == Pass::kWgrad;
  Listing listing(problem, hardware);
  if (problem.channels_first) {
    offer_rows(listing, problem, hardware);
    return {listing.take().back()};
  }

  listing.offer<Tiling>("implicit_gemm", "channels", "", Form{Lanes::kOutputs, dgrad});
  if (hardware.has_pairs && problem.type == DType::kBFloat16) {
    listing.offer<Tiling>("implicit_gemm", "pairs", packed_refusal(problem),
                          Form{Lanes::kPacked, dgrad});
  }
  if (hardware.has_quads && problem.type == DType::kInt8 && !wgrad) {
    listing.offer<Tiling>("implicit_gemm", "quads", packed_refusal(problem),
                          Form{Lanes::kPacked, dgrad});
  }
  if (!wgrad) {
    listing.offer<Tiling>("implicit_gemm", "reduction", "", Form{Lanes::kReduction, dgrad});
  } else if (problem.group_outputs < problem.group_inputs &&
             problem.group_outputs < 2 * hardware.lanes(problem.type) &&
             can_exchange_operands(problem)) {
    listing.offer<Tiling>("implicit_gemm", "exchanged", listing.only_zeros(),
                          Form{Lanes::kOutputs, true});
  }
  if (!dgrad) {
    const std::string_view refusal = Streamed::refusal(problem);
    listing.offer<Streamed>("implicit_gemm", "streamed",
                            refusal.empty() ? listing.only_zeros() : refusal);
  }
  listing.offer<Tiling>("depthwise", "groups", narrow_refusal(problem),
                        Form{Lanes::kGroups, dgrad});
  listing.offer<Sliding>("depthwise", "sliding", Sliding::refusal(problem, hardware));
  offer_rows(listing, problem, hardware);
  if (dgrad) {
    const std::string_view refusal = im2col_refusal(problem);
    listing.offer<Col2im>("im2col", "", refusal.empty() ? listing.only_zeros() : refusal);
  } else {
    listing.offer<Tiling>("im2col", "", im2col_refusal(problem),
                          Form{Lanes::kOutputs, false, true});
  }
  // It has run only as a twin, so it runs by name, or once `autotune` has checked it.
  const Form amx{.lanes = Lanes::kPacked, .transposed = dgrad, .on_amx = true};
  listing.offer<Tiling>("amx", "", amx_refusal(problem, hardware), amx).automatic = false;

  // Those who ask for float64 want its last digits, so Winograd runs there only by name.
  Candidate<Plan>& winograd = listing.offer<Winograd>("winograd", "", Winograd::refusal(problem));
  winograd.cycles += problem.is_prepared ? 0 : kLeastWinogradGain;
  winograd.automatic = !problem.wants_plain_sums && Winograd::stays_causal(problem) &&
                       problem.type != DType::kFloat64;

  std::vector<Candidate<Plan>> listed = listing.take();
  if (problem.transposed_filter) transpose_filter(listed, problem);
  for (Candidate<Plan>& each : listed) {
    if (problem.is_prepared && each.refusal.empty()) describe_prepared_form(each.plan, problem);
  }
  return listed;
}

std::string describe(const Plan& plan) {
  return std::visit([](const auto& method) { return method.describe(); }, plan.method) + ", " +
         std::to_string(plan.threads) + (plan.threads > 1 ? " threads" : " thread") +
         (plan.threads > 1 && !plan.wakes ? " if awake" : "");
}

Facts facts(const Plan& plan) {
  Facts all{{"threads", plan.threads},
            {"items", plan.items},
            {"busy_cycles", static_cast<int64_t>(std::min(plan.busy_cycles, 0x1p62))},
            {"prepared_bytes", plan.prepared_bytes},
            {"runs_a_tail", plan.runs_a_tail()},
            {"reads_a_front", plan.reads_a_front()},
            {"reads_borders", plan.reads_borders},
            {"reads_transposed_filter", plan.reads_transposed_filter()}};
  for (const auto& [name, term] : {std::pair{"products", &Work::products},
                                   {"images", &Work::images},
                                   {"filter", &Work::filter},
                                   {"bookkeeping", &Work::bookkeeping},
                                   {"memory", &Work::memory}}) {
    all.emplace_back(name, static_cast<int64_t>(std::min(plan.work.*term, 0x1p62)));
  }
  if (const auto* winograd = std::get_if<Winograd>(&plan.method)) {
    all.insert(all.end(), {{"shares_tiles", winograd->shares_tiles},
                           {"duplicates", winograd->duplicates},
                           {"tile_height", winograd->tile[kAxes - 2]},
                           {"tile_width", winograd->tile[kAxes - 1]}});
  }
  if (const auto* rows = std::get_if<AlongRows>(&plan.method)) {
    all.emplace_back("planar", rows->planar);
  }
  return all;
}

}  // namespace jaxconv::cpu
