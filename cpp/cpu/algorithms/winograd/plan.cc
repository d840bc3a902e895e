#include "cpu/algorithms/winograd/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/algorithms/winograd/windows.h"

namespace jaxconv::cpu {
namespace {

// A third axis with strands of over 4 points would magnify rounding errors past the promised bound.
constexpr int kMaxLargeAxes = 2;
constexpr int64_t kMaxPoints = 144;  // bounds the scratch memory
// With fewer rows, wgrad's products wait for dy's points to arrive from the outer caches.
constexpr int64_t kLeastGradientRows = 16;
// Beyond this, a transformed filter is likely to come from main memory.
constexpr int64_t kMaxSharedBytes = 12 << 20;
// A thread's duplicate stays near its caches, and all of them add little to the work.
constexpr double kMaxDuplicateBytes = 1.5 * (1 << 20);
constexpr double kMaxAddedShare = 0.15;

double filtered_axes(const Correlation& correlation) {
  return real(
      std::ranges::count_if(correlation.dims, [](const Dim& dim) { return dim.taps() > 1; }));
}

// To transform one vector at one point.
double vector_cycles(const Correlation& correlation) {
  return 1.5 + 1.5 * filtered_axes(correlation);
}

bool windows_overlap(const Axis& axis) { return axis.kernel > axis.stride; }

Winograd with_least_tile(const Problem& problem) {
  Winograd plan{.correlation = Correlation(problem, problem.pass == Pass::kDgrad), .gemm = {}};
  const bool stays_causal = Winograd::stays_causal(problem);
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = plan.correlation.dims[i].axis;
    plan.tile[i] = windows_overlap(axis) && !(stays_causal && axis.is_causal) ? 2 : 1;
  }
  return plan;
}

// The answer is the same for all three passes.
bool tile_fits(const Winograd& plan) {
  double points = 1;
  double targets = 1;
  int large_axes = 0;
  for (int i = 0; i < kAxes; ++i) {
    const TiledAxis axis = plan.axis(i);
    points *= real(axis.points());
    targets *= real(axis.tile * axis.dim.axis.stride);
    large_axes += axis.tile > 1 && axis.tile + axis.longest_strand() - 1 > 4;
  }
  return points <= kMaxPoints && targets <= std::numeric_limits<OutputMask>::digits &&
         large_axes <= kMaxLargeAxes;
}

double filter_bytes(const Problem& problem, const Winograd& plan) {
  return real(plan.correlation.sources * plan.correlation.targets) *
         real(plan.points * bytes_of(accumulator_of(problem.type)));
}

// Where a layer's prepared filter is small, the whole model's are likely to stay in L3.
double streamed_bytes_per_cycle(const Problem& problem, const Winograd& plan) {
  constexpr double kSmallBytes = 2.5 * (1 << 20);
  return filter_bytes(problem, plan) <= kSmallBytes ? 12 : 4;
}

// In wgrad, every thread holds a transformed filter of its own.
bool filter_fits_the_caches(const Problem& problem, const Hardware& hardware,
                            const Winograd& plan) {
  const int64_t holders = problem.pass == Pass::kWgrad ? 1 : hardware.threads;
  return filter_bytes(problem, plan) <= real(holders * hardware.l2_bytes);
}

// A thread reads a prepared filter far sooner than it transforms, or fetches, the others' tiles.
bool keeps_own_tiles(const Problem& problem, const Hardware& hardware, const Winograd& plan) {
  constexpr int64_t kTargetsPerTile = 6;
  return problem.is_prepared && !hardware.has_many_threads() &&
         filter_bytes(problem, plan) <= kMaxSharedBytes &&
         plan.tiles() >= hardware.threads * plan.gemm.rows() &&
         plan.tiles() * kTargetsPerTile >= plan.correlation.targets;
}

bool should_share_tiles(const Problem& problem, int64_t threads, const Winograd& plan) {
  const Correlation& correlation = plan.correlation;
  const double filter = real(correlation.sources * correlation.targets);
  const double bytes = filter_bytes(problem, plan);
  const double sources = real(plan.tiles()) * real(correlation.sources);
  if (problem.pass == Pass::kWgrad) {  // every thread would hold a transformed filter of its own
    const double targets = real(plan.tiles()) * real(correlation.targets);
    return 4 * bytes > kMaxSharedBytes || sources + targets < filter * real(threads);
  }
  const bool feeds_threads =
      correlation.targets >= threads * plan.gemm.panel() || plan.tiles() <= 2 * plan.gemm.rows();
  return bytes > kMaxSharedBytes || (sources < filter && feeds_threads);
}

// A batch stays in cache, unless the filter, which each batch transforms again, is larger still.
int64_t most_shared_tiles(const Problem& problem, const Winograd& plan) {
  const Correlation& correlation = plan.correlation;
  const int64_t channels =
      correlation.sources + (problem.pass == Pass::kWgrad ? correlation.targets : 0);
  const int64_t cached = kMaxSharedBytes / bytes_of(accumulator_of(problem.type)) / plan.points;
  const int64_t room = std::max(cached, correlation.sources * correlation.targets);
  const int64_t accurate = ceil_div(plan.tiles(), kMaxSerialTerms);  // wgrad adds up its batches
  return std::clamp<int64_t>(std::max(room / channels, accurate), 16, 2 * Winograd::kMaxDepth);
}

void choose_blocking(const Problem& problem, const Hardware& hardware, Winograd& plan) {
  const Correlation& correlation = plan.correlation;
  const bool gradient = problem.pass == Pass::kWgrad;
  const int64_t line = kLineBytes / bytes_of(accumulator_of(problem.type));
  const int64_t rows = plan.gemm.rows();
  const int64_t tiles = plan.tiles();
  const int64_t threads = hardware.threads;
  const int64_t busy = std::min(threads, hardware.wanted_items(2));
  const int64_t wanted_items = hardware.wanted_items(2);
  const auto cut_targets = [&](int64_t blocks) {
    const int64_t most = ceil_div(correlation.targets, blocks);
    plan.block =
        round_up(even_piece(correlation.targets, most, plan.gemm.panel()), plan.gemm.lanes);
  };

  plan.slice = even_piece(correlation.sources, Winograd::kMaxDepth, line);
  plan.splits = plan.readers = 1;
  if (plan.shares_tiles) {
    plan.batch = even_piece(tiles, most_shared_tiles(problem, plan));
    const int64_t blocks = ceil_div(correlation.targets, 64);
    if (!gradient) return cut_targets(round_up(std::max(blocks, wanted_items), busy));
    const int64_t most = std::min<int64_t>(48, correlation.sources * blocks / wanted_items);
    plan.slice = even_piece(correlation.sources, most, line);
    cut_targets(std::max(blocks, ceil_div(wanted_items, plan.slices())));
    // A narrower tile is slower, but not as slow as an idle thread.
    while (plan.blocks() * plan.slices() < busy && plan.block > plan.gemm.lanes)
      plan.block -= plan.gemm.lanes;
    return;
  }

  // A batch must pay for fetching the transformed filter, unless that stays in L2 too.
  const int64_t room = hardware.l2_elements(problem.type) / 2 / plan.points;
  const int64_t least =
      correlation.sources * correlation.targets < room ? rows : (gradient ? 64 : 24);
  const int64_t fitting =
      std::clamp(room / (correlation.sources + correlation.targets), least, Winograd::kMaxDepth);
  const int64_t most = std::min(fitting, ceil_div(tiles, wanted_items));
  plan.batch = gradient ? even_piece(tiles, most) : even_piece(tiles, most / rows * rows, rows);
  if (hardware.grain != 1) plan.batch = even_piece(tiles, std::max(most, rows / 2 + 1));
  // Few batches must share out evenly, and each should use a weight for a few register tiles.
  if (!gradient && threads > 1 && !hardware.has_many_threads() &&
      plan.batches() < kItemsPerThread * threads) {
    const int64_t batches = ceil_div(tiles, std::min(fitting, std::max(most, 3 * rows)));
    plan.batch = std::clamp(ceil_div(tiles, round_up(batches, threads)),
                            std::min(tiles, rows / 2 + 1), tiles);
  }
  cut_targets(
      std::max(ceil_div(correlation.targets, 128), gradient ? 1 : ceil_div(busy, plan.batches())));
  if (!gradient) plan.readers = std::min(plan.blocks(), ceil_div(threads, 2 * plan.batches()));
  if (gradient && threads > 1) {
    plan.splits = std::min(plan.batches(), plan.batches() >= 8 * threads ? wanted_items : busy);
  }
}

// The blocks of a shared batch are few and equal, so an odd one leaves the other threads idle.
double stretch(const Problem& problem, const Hardware& hardware, const Winograd& plan) {
  const int64_t items = plan.items(problem.pass);
  if (hardware.has_many_threads()) return hardware.stretch(items);
  if (!plan.shares_tiles || problem.pass == Pass::kWgrad) return hardware.stretch(2 * items);
  return real(round_up(items, hardware.threads)) / real(items);
}

bool should_duplicate(const Problem& problem, int64_t threads, const Winograd& plan) {
  const Correlation& correlation = plan.correlation;
  if (problem.pass == Pass::kWgrad || threads == 1) return false;
  if (problem.is_prepared && !plan.shares_tiles) return false;
  const int64_t rows = plan.shares_tiles ? plan.tiles() : correlation.targets;
  const double elements = real(plan.points * rows * correlation.sources);
  const double added = real((threads - 1) * correlation.groups) * elements / real(plan.gemm.lanes) *
                       vector_cycles(correlation);
  return elements * real(bytes_of(accumulator_of(problem.type))) <= kMaxDuplicateBytes &&
         added <= kMaxAddedShare * plan.work(problem).cycles();
}

}  // namespace

std::string_view Winograd::refusal(const Problem& problem) {
  if (problem.highest_precision) return "the highest precision rules it out";
  if (problem.type == DType::kInt8) return "it needs a floating-point type";
  const auto has_gaps = [](const Axis& axis) {
    return axis.stride > 1 && (axis.kernel < axis.stride || axis.dilation > 1);
  };
  if (std::ranges::none_of(problem.axes, windows_overlap)) return "it needs windows that overlap";
  if (std::ranges::any_of(problem.axes, has_gaps)) {
    return "a strided axis needs as many taps as its stride, and no dilation";
  }
  return tile_fits(with_least_tile(problem)) ? "" : "the filter is too large for its tiles";
}

bool Winograd::stays_causal(const Problem& problem) {
  const auto gains = [](const Axis& axis) { return windows_overlap(axis) && !axis.is_causal; };
  // The phases of a stride share a tile, though their windows differ.
  const auto mixes = [](const Axis& axis) { return axis.is_causal && axis.stride > 1; };
  return std::ranges::any_of(problem.axes, gains) && std::ranges::none_of(problem.axes, mixes);
}

Winograd Winograd::cheapest(const Problem& problem, const Hardware& hardware) {
  Winograd plan = with_least_tile(problem);
  plan.gemm = GemmTile::for_columns(plan.correlation.targets, problem.type, hardware);
  plan.fma_cost = hardware.fma_cost;
  const Coordinates least_tile = plan.tile;
  Coordinates sizes{};
  for (int i = 0; i < kAxes; ++i) sizes[i] = least_tile[i] == 1 ? 1 : kMaxWinogradTile - 1;

  const Work rates = fitted_rates(hardware, "winograd", problem.pass);
  Winograd best = plan;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](Winograd each) {
    choose_blocking(problem, hardware, each);
    // A narrow piece of a filter that is transformed on the way gains by staying in L2.
    const double narrowness = problem.is_prepared ? hardware.narrowness(each.gemm.vectors) : 1;
    if (const double cycles =
            each.work(problem).cycles(rates) * stretch(problem, hardware, each) * narrowness;
        cycles < least) {
      least = cycles;
      best = each;
    }
  };
  for_each_point(sizes, [&](const Coordinates& at) {
    for (int i = 0; i < kAxes; ++i) plan.tile[i] = least_tile[i] + at[i];
    if (!tile_fits(plan)) return;
    plan.points = volume(plan.each(&TiledAxis::points));
    const bool keeps_tiles = keeps_own_tiles(problem, hardware, plan);
    plan.shares_tiles = !keeps_tiles && should_share_tiles(problem, hardware.threads, plan);
    consider(plan);
    if (keeps_tiles) return;
    // A narrower register tile, or sharing the other operand, is slower but may feed more threads.
    const bool has_few_tiles =
        plan.tiles() < plan.correlation.targets && problem.pass != Pass::kWgrad;
    const bool may_starve = hardware.has_many_threads() || (hardware.threads > 1 && has_few_tiles);
    for (Winograd other = plan; may_starve && other.gemm.vectors > 0; --other.gemm.vectors) {
      other.shares_tiles = true;
      consider(other);
      other.shares_tiles = false;
      if (filter_fits_the_caches(problem, hardware, other)) consider(other);
    }
  });
  best.duplicates = should_duplicate(problem, hardware.threads, best);
  return best;
}

Work Winograd::work(const Problem& problem) const {
  const double sources = real(ceil_div(correlation.sources, gemm.lanes));
  const double targets = real(ceil_div(correlation.targets, gemm.lanes));

  // All of these are per point.
  const double products =
      problem.pass == Pass::kWgrad
          ? real(batches() * std::max(correlation.sources, kLeastGradientRows)) *
                gemm.row_cycles(correlation.targets, real(tiles()) / real(batches()))
          : real(tiles() * slices()) *
                gemm.row_cycles(correlation.targets, real(correlation.sources) / real(slices()));
  const double transform = vector_cycles(correlation);
  const double filters = real(shares_tiles ? batches() : splits) + (shares_tiles ? 0 : 1);
  const double filter = filters * real(correlation.sources) * targets * transform;
  const double calls = real(tiles()) * (6 * filtered_axes(correlation) + 200 / real(points));
  const double all = real(correlation.groups * points);
  // A thread's own batch is written and read again, which is slow once it outgrows any L2.
  const int64_t channels =
      correlation.sources + (problem.pass == Pass::kWgrad ? correlation.targets : block);
  const double batch_bytes = real(points * batch * channels) * sizeof(float);
  const double spill = !shares_tiles && batch_bytes > (2 << 20) ? 2 : 1;
  // A prepared filter is larger than w, and streams from memory beside the products.
  const double stream =
      real(shares_tiles ? batches() : 1) * real(correlation.sources * correlation.targets) *
      real(bytes_of(accumulator_of(problem.type))) / streamed_bytes_per_cycle(problem, *this);
  const double hidden = std::min(stream, products * fma_cost);
  const double wait = stream - hidden * 3 / 4;
  return {all * products,
          all * real(tiles()) * (sources * real(readers) + targets) * transform * spill,
          all * (problem.is_prepared ? wait : filter),
          all * calls + real(correlation.groups) * 4 * kSetupCycles};
}

int64_t Winograd::scratch_elements(const Problem& problem, int threads) const {
  const int64_t element_bytes = bytes_of(accumulator_of(problem.type));
  const int64_t sources = slices() * Points(*this, batch, slice, element_bytes).part_pitch;
  const int64_t targets = Points(*this, batch, block, element_bytes).part_pitch;
  const int64_t piece = Points(*this, slice, block, element_bytes).part_pitch;
  const int64_t pieces = slices() * blocks();
  if (problem.pass != Pass::kWgrad) {
    const int64_t copies = duplicates ? threads : 1;
    const int64_t tiles = sources + batch * sizes_per_tile();
    return shares_tiles ? copies * tiles + threads * (piece_size(element_bytes) + targets)
                        : copies * filter_size(element_bytes) + threads * (tiles + targets);
  }
  const int64_t tiles = sources + blocks() * targets;
  const int64_t partials = splits * pieces * piece / points * correlation.taps;
  return partials +
         (shares_tiles ? tiles + 2 * piece * threads : threads * (tiles + (pieces + 1) * piece));
}

int64_t Winograd::piece_size(int64_t element_bytes) const {
  const int64_t line = kLineBytes / element_bytes;
  return Points(*this, slice, block, element_bytes).part_pitch + 2 * round_up(slice, line) + line;
}

std::string Winograd::describe() const {
  using std::to_string;
  std::string size;
  for (const int64_t m : tile) {
    if (m > 1) size += (size.empty() ? "" : "x") + to_string(m);
  }
  return to_string(tiles()) + " tiles of " + size + ", " + to_string(batches()) + " batches, " +
         to_string(blocks()) + " blocks, " + to_string(slices()) + " slices, " +
         (splits > 1 ? to_string(splits) + " splits, " : "") +
         (duplicates ? "duplicating " : "sharing ") + (shares_tiles ? "tiles" : "the filter");
}

Coordinates Winograd::tile_grid() const {
  Coordinates grid{};
  for (int i = 0; i < kAxes; ++i) {
    const int64_t dilation = correlation.dims[i].axis.dilation;
    const int64_t period = dilation * tile[i];
    const int64_t positions = correlation.positions[i];
    grid[i] = positions / period * dilation + std::min(dilation, positions % period);
  }
  return grid;
}

}  // namespace jaxconv::cpu
