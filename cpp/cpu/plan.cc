#include "cpu/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/blocking.h"

namespace jaxconv::cpu {
namespace {

// The model's core starts two vector loads and two FMAs a cycle, and an FMA takes four.
constexpr double kPorts = 2;
constexpr double kLatency = 4;
constexpr double kTileCallCycles = 25;
constexpr double kTiledSetupCycles = 3000;
constexpr double kCyclesWorthAThread = 60000;
constexpr int64_t kMaxNarrowGroup = 8;

double real(int64_t value) { return static_cast<double>(value); }

// One iteration of a tile's loop.
double step_cycles(Lanes lanes, double rows, double vectors) {
  const double loads = vectors + (lanes == Lanes::kGroups ? rows * vectors : rows);
  // Loads do not hide entirely, least of all those of b, which come from L2.
  return std::max({rows * vectors / kPorts, loads / kPorts, kLatency}) + loads / 32 + vectors / 8;
}

double strip_cycles(const Tiling& tiling, Pass pass, int64_t columns) {
  const Correlation& correlation = tiling.correlation;
  const double vectors = real(ceil_div(columns, tiling.vector_columns()));
  const double positions = real(volume(correlation.positions));
  const double depth = real(correlation.taps * tiling.steps(correlation.sources));
  if (pass == Pass::kWgrad) {
    const double tiles = std::ceil(depth / tiling.rows);
    return positions * (tiles * step_cycles(tiling.lanes, depth / tiles, vectors) + vectors);
  }
  double store_cycles = tiling.lanes == Lanes::kReduction ? 4 * vectors : vectors;
  if (columns % tiling.vector_columns() != 0) store_cycles += 10;
  return positions * (depth * step_cycles(tiling.lanes, tiling.rows, vectors) / tiling.rows +
                      real(correlation.phases) * (store_cycles + kTileCallCycles / tiling.rows));
}

double tiled_cycles(const Tiling& tiling, Pass pass) {
  const Correlation& correlation = tiling.correlation;
  const int64_t ragged = tiling.group_columns() % tiling.strip_columns();
  const int64_t whole = tiling.group_columns() / tiling.strip_columns();
  const double group = real(whole) * strip_cycles(tiling, pass, tiling.strip_columns()) +
                       (ragged > 0 ? strip_cycles(tiling, pass, ragged) : 0);

  // Patches are filled by vectors, unless each lane must be picked.
  const bool picks = tiling.lanes == Lanes::kGroups && !tiling.one_to_one();
  const double pixel =
      picks ? real(correlation.sources * tiling.group_strips() * tiling.strip_columns())
            : real(correlation.groups * correlation.sources) / tiling.lane_count;
  return kTiledSetupCycles + real(tiling.groups()) * group +
         real(volume(correlation.slides.each(&Slide::source))) * pixel;
}

double direct_cycles(const Problem& problem) {
  return 3 * problem.multiplies() + 40 * real(problem.result_size());
}

int threads_for(double cycles, const Hardware& hardware) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesWorthAThread, 1, hardware.threads));
}

// wgrad can slide dy past x instead. Every pixel of x then meets every tap, if only through a zero,
// so this is right only if none of them is outside all windows: it might hold a NaN.
bool can_exchange_operands(const Problem& problem) {
  return std::ranges::all_of(problem.axes, [](const Axis& axis) {
    const int64_t reach = axis.output + (axis.kernel - 1) * axis.dilation - axis.pad;
    return axis.stride == 1 && axis.pad >= 0 && reach >= axis.input && axis.output >= axis.dilation;
  });
}

// Keeps the cheapest register tile that it is shown.
class Search {
 public:
  Search(const Problem& problem, const Hardware& hardware)
      : problem_(problem), hardware_(hardware) {}

  void consider(Lanes lanes, bool transposed) {
    Tiling tiling{.correlation = Correlation(problem_, transposed), .lanes = lanes};
    tiling.lane_count = hardware_.vector_bytes / bytes_of(accumulator_of(problem_.type));
    for (tiling.vectors = 1; tiling.vectors <= kMaxVectors; ++tiling.vectors) {
      tiling.rows = max_rows(hardware_.registers, tiling.vectors);
      if (const double cycles = tiled_cycles(tiling, problem_.pass); cycles < cycles_) {
        cycles_ = cycles;
        best_ = tiling;
      }
      if (tiling.strip_columns() >= tiling.group_columns()) break;
    }
  }

  Candidate<Plan> candidate(std::string_view algorithm) {
    Hardware used = hardware_;
    used.threads = threads_for(cycles_, hardware_);
    choose_blocking(problem_, used, best_);
    return {algorithm, "", cycles_, {best_, used.threads, scratch_bytes(problem_, used, best_)}};
  }

 private:
  const Problem& problem_;
  const Hardware& hardware_;
  Tiling best_;
  double cycles_ = std::numeric_limits<double>::infinity();
};

Candidate<Plan> direct(const Problem& problem, const Hardware& hardware, std::string_view name) {
  const double cycles = direct_cycles(problem);
  return {name, "", cycles, {std::nullopt, threads_for(cycles, hardware), 0}};
}

constexpr std::string_view kRankRefusal = "it needs a spatial rank of at most 3";

Candidate<Plan> implicit_gemm(const Problem& problem, const Hardware& hardware) {
  constexpr std::string_view kName = "implicit_gemm";
  if (problem.rank > kTunedRank) return {kName, kRankRefusal};
  if (problem.empty()) return direct(problem, hardware, kName);
  Search search(problem, hardware);
  search.consider(Lanes::kOutputs, problem.pass == Pass::kDgrad);
  if (problem.pass != Pass::kWgrad) {
    search.consider(Lanes::kReduction, problem.pass == Pass::kDgrad);
  } else if (problem.group_outputs < problem.group_inputs && can_exchange_operands(problem) &&
             problem.group_outputs * bytes_of(accumulator_of(problem.type)) <
                 2 * int64_t{hardware.vector_bytes}) {
    search.consider(Lanes::kOutputs, true);
  }
  return search.candidate(kName);
}

Candidate<Plan> depthwise(const Problem& problem, const Hardware& hardware) {
  constexpr std::string_view kName = "depthwise";
  if (problem.rank > kTunedRank) return {kName, kRankRefusal};
  const bool narrow = problem.groups > 1 && problem.group_inputs <= kMaxNarrowGroup &&
                      problem.group_outputs <= kMaxNarrowGroup;
  if (problem.group_inputs != 1 && !narrow) {
    return {kName, "it needs groups of one input channel, or several groups of at most 8 channels"};
  }
  if (problem.empty()) return direct(problem, hardware, kName);
  Search search(problem, hardware);
  search.consider(Lanes::kGroups, problem.pass == Pass::kDgrad);
  return search.candidate(kName);
}

}  // namespace

std::array<Candidate<Plan>, 3> candidates(const Problem& problem, const Hardware& hardware) {
  return {direct(problem, hardware, "direct"), implicit_gemm(problem, hardware),
          depthwise(problem, hardware)};
}

std::string describe(const Plan& plan) {
  using std::to_string;
  const std::string threads = to_string(plan.threads) + (plan.threads > 1 ? " threads" : " thread");
  if (!plan.tiling) return "one sum per element, " + threads;
  const Tiling& tiling = *plan.tiling;
  constexpr const char* kLanes[] = {"channels", "groups", "the reduction"};
  std::string text = "tiles of " + to_string(tiling.rows) + "x" + to_string(tiling.vectors) +
                     " vectors along " + kLanes[static_cast<int>(tiling.lanes)] + ", " +
                     to_string(tiling.boxes()) + " boxes of " + to_string(tiling.box[0]);
  for (int i = 1; i < kAxes; ++i) text += "x" + to_string(tiling.box[i]);
  text +=
      ", " + to_string(tiling.blocks()) + " blocks, " + to_string(tiling.chunks()) + " chunks, ";
  if (tiling.splits > 1) text += to_string(tiling.splits) + " splits, ";
  if (tiling.in_place) text += "read in place, ";
  return text + threads;
}

}  // namespace jaxconv::cpu
