// Plans a Tiling: its register tile, and slices, blocks and regions that fit the caches and feed
// the threads.
#include <algorithm>
#include <cmath>

#include "cpu/algorithms/halo.h"
#include "cpu/algorithms/implicit_gemm/balance.h"
#include "cpu/algorithms/implicit_gemm/plan.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kSliceDepth = 640;  // steps between visits to the sums
constexpr int64_t kSliceRows = 288;   // wgrad: rows that share one copy of the target
constexpr int64_t kMaxPositions = 1024;
constexpr int64_t kFewPositions = 256;  // one region can hold them, so each weight is packed once
constexpr int64_t kRoundDepth = 256;
constexpr int64_t kMaxRounds = 192;  // their sums are added one by one, so more would lose accuracy
constexpr int64_t kPanelBytes = 8 << 10;        // wgrad: a region of a narrow panel
constexpr int64_t kDepthwiseBytes = 12 << 10;   // a block of depthwise weights, likewise
constexpr int64_t kFewWeightsBytes = 32 << 10;  // which stay in L1 from region to region
constexpr double kNewRowBytes = 2048;           // starting a row costs as much as copying this
constexpr double kLeastFetchedBytes = 1 << 20;
constexpr double kRaggedRowCycles = 8;  // its epilogue goes through memory, in pieces
constexpr double kCopyCallCycles = 30;
constexpr double kWordCycles = 0.5;  // to copy one of a run of bytes
constexpr double kNearly = 1.04;     // as fast as the best register tile

int64_t taps_used(const Tiling& tiling, Pass pass) {
  const Correlation& correlation = tiling.correlation;
  return pass == Pass::kWgrad || tiling.unfolds ? correlation.taps : correlation.live_taps();
}

Work panel_work(const Tiling& tiling, Pass pass, int64_t columns) {
  const Correlation& correlation = tiling.correlation;
  const double vectors = real(ceil_div(columns, tiling.vector_columns()));
  const double positions = real(volume(correlation.positions));
  const double depth = real(taps_used(tiling, pass) * tiling.steps(correlation.sources));
  const auto step = [&](double rows) {
    if (const int halves = tiling.halves_for(columns))
      return kNearly * step_cycles(tiling.lanes, rows, halves) / 2;
    return tiling.on_amx ? amx_step_cycles(vectors) : step_cycles(tiling.lanes, rows, vectors);
  };
  if (pass == Pass::kWgrad) {
    const double tiles = std::ceil(depth / tiling.rows);
    return {.products = positions * tiles * step(depth / tiles),
            .images = positions * vectors * real(tiling.slices()),
            .bookkeeping = real(tiling.regions()) * (tiles * kTileCallCycles + depth * vectors)};
  }
  const double tiles = real(tiling.regions() * ceil_div(volume(tiling.region), tiling.rows));
  const double rows = std::min(real(tiling.rows), real(volume(tiling.region)));
  const double store_cycles = tiling.lanes == Lanes::kReduction ? 4 * vectors : vectors;
  const double ragged_cycles = columns % tiling.vector_columns() == 0 ? 0 : kRaggedRowCycles;
  return {.products = positions * depth * step(rows) / rows,
          .images = real(correlation.phases) * positions * ragged_cycles,
          .bookkeeping =
              real(correlation.phases) * (positions * store_cycles + tiles * kTileCallCycles)};
}

// A pointwise layer has no use for the shape of its image, and a short row costs more to start than
// to copy. So its pixels then count as one row, as they do in fprop and dgrad, which can cut that
// evenly.
void join_rows(const Problem& problem, Correlation& correlation) {
  constexpr int64_t kShortRow = 256;  // elements
  const auto is_pointwise = [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
  };
  const int64_t row = correlation.positions.back() * std::max(problem.inputs(), problem.outputs());
  if (problem.pass == Pass::kWgrad && row >= kShortRow) return;
  if (!std::ranges::all_of(problem.axes, is_pointwise)) return;
  correlation.positions = {1, 1, 1, volume(correlation.positions)};
  for (int i = 0; i < kAxes; ++i) {
    Axis& axis = correlation.dims[i].axis;
    axis.input = axis.output = correlation.positions[i];
  }
}

// The pixels under a row of taps can count as one pixel with more channels. That fills the words of
// packed terms, which the few channels of a picture do not. But where windows overlap, each is then
// copied apart.
bool gains_from_joined_taps(const Problem& problem, const Tiling& tiling) {
  const Axis& row = problem.axes[kTunedRank - 1];
  if (problem.pass != Pass::kFprop || problem.groups > 1 || problem.flip ||
      problem.transposed_filter || row.dilation > 1 || !is_uniform(row.border)) {
    return false;
  }
  const double words = real(ceil_div(problem.group_inputs, packed_terms(problem.type)));
  const double joined =
      real(ceil_div(row.kernel * problem.group_inputs, packed_terms(problem.type)));
  const double steps = (real(row.kernel) * words - joined) * real(problem.taps() / row.kernel);
  const double step = tiling.on_amx ? 0 : real(ceil_div(problem.outputs(), tiling.lane_count)) / 2;
  const Axis& column = problem.axes[kTunedRank - 2];
  const double copies = (joined - real(std::min(row.stride, row.kernel)) * words) *
                        real(std::min(column.stride, column.kernel));
  return steps > 0 && steps * step >= kWordCycles * copies;
}

void pack_terms(Problem problem, Tiling& tiling) {
  const int64_t terms = packed_terms(problem.type);
  Correlation& correlation = tiling.correlation;
  const int64_t width = correlation.dims.back().source();
  const int64_t pixel = correlation.sources * bytes_of(problem.type);
  ByteRuns runs{pixel, pixel, 0, width, width * pixel};
  if (gains_from_joined_taps(problem, tiling)) {
    Axis& row = problem.axes[kTunedRank - 1];
    runs = {row.kernel * pixel, row.stride * pixel, -row.pad * pixel, row.output, runs.row_bytes};
    problem.group_inputs *= row.kernel;
    row = {.input = row.output, .output = row.output};
    correlation = Correlation(problem, false);
  }
  const int64_t channels = correlation.sources;
  correlation.sources = ceil_div(channels, terms);
  correlation.source_pitch *= terms;
  tiling.missing_terms = correlation.sources * terms - channels;
  const bool is_dense =
      runs.step == runs.bytes && runs.first == 0 && runs.row_bytes == runs.per_row * runs.bytes;
  if (tiling.missing_terms > 0 || !is_dense) tiling.runs = runs;
}

// Adding the halves takes as long as a few steps do.
bool gains_from_halves(const Tiling& tiling, const Problem& problem) {
  constexpr int64_t kLeastDepth = 16;
  const Correlation& correlation = tiling.correlation;
  const bool has_kernel =
      has_halved_tiles(tiling.lane_count) && !tiling.on_amx &&
      (problem.type == DType::kInt8 ? tiling.lanes == Lanes::kPacked : tiling.broadcasts());
  return has_kernel && problem.pass != Pass::kWgrad && correlation.sources % 2 == 0 &&
         correlation.sources * correlation.taps >= kLeastDepth * correlation.phases;
}

// Equal panels share their calls, and give a tail whole units of a strip.
double unevenness(const Tiling& tiling) {
  return tiling.group_columns() % tiling.panel_columns() == 0 ? 1 : 1.03;
}

class Blocker {
 public:
  Blocker(const Problem& problem, const Hardware& hardware, Tiling& tiling)
      : problem_(problem),
        correlation_(tiling.correlation),
        tiling_(tiling),
        hardware_(hardware),
        element_bytes_(bytes_of(accumulator_of(problem.type))),
        l2_(hardware.l2_bytes / element_bytes_) {}

  void block_correlation() {
    const int64_t phase_taps = ceil_div(correlation_.taps, correlation_.phases);
    choose_slice(kSliceDepth / phase_taps * (tiling_.lanes == Lanes::kReduction ? 4 : 1));
    if (tiling_.lanes != Lanes::kGroups && !tiling_.unfolds &&
        volume(correlation_.positions) <= kFewPositions && problem_.w_size() > l2_ / 8 &&
        phase_taps * tiling_.steps(correlation_.sources) <= kMaxRounds * kRoundDepth) {
      choose_slice(kRoundDepth * (tiling_.lanes == Lanes::kReduction ? 4 : 1));
      if (phase_taps > 1) thin_the_slice();
      tiling_.round_taps = even_piece(phase_taps, kRoundDepth / tiling_.steps(tiling_.slice));
      if (problem_.taps_last) {  // then a source's taps are packed together
        choose_slice(std::max(kRoundDepth / phase_taps, correlation_.sources / (kMaxRounds / 2)));
        tiling_.round_taps = phase_taps;
      }
    }
    const int64_t band_taps = tiling_.packs_in_cache() ? tiling_.round_taps : phase_taps;
    choose_block(band_taps * tiling_.steps(tiling_.slice) * vector_elements());
    // With several taps, one or two long copies stream better than a tile's short rows do.
    tiling_.in_place = (correlation_.taps == correlation_.phases || tiling_.blocks() > 2) &&
                       !tiling_.unfolds && !tiling_.on_amx && can_read_in_place();
    tiling_.blocks_outermost = tiling_.lanes != Lanes::kGroups && problem_.w_size() > l2_ / 2;

    // A long filter's window outgrows the cache by itself, and must then serve many positions.
    const int64_t max_halo = std::max(l2_ / 4, halo_size({1, 1, 1, 1}) * 3 / 2);
    shrink_region_while([&] {
      const int64_t positions = volume(tiling_.region);
      return positions > kMaxPositions ||
             (!tiling_.in_place && halo_size(tiling_.region) > max_halo) ||
             (tiling_.resumes() && tiling_.block_sums(positions) > l2_ / 4);
    });

    // Regions give way first, as long as each still pays for fetching its block's weights.
    const auto too_few = [&](int64_t per_thread) {
      return tiling_.regions() * tiling_.blocks() < hardware_.wanted_items(per_thread);
    };
    const int64_t items = tiling_.packs_in_cache() ? 2 : items_per_thread();
    const bool has_few_weights = problem_.w_size() * element_bytes_ <= kFewWeightsBytes;
    const int64_t least = tiling_.packs_in_cache() ? kFewPositions : has_few_weights ? 48 : 128;
    shrink_region_while([&] { return too_few(items) && volume(tiling_.region) > least; });
    while (too_few(has_few_weights ? 2 : items) && halve_block()) {
    }
    shrink_region_while(
        [&] { return too_few(2) && volume(tiling_.region) > 2 * int64_t{tiling_.rows}; });
    if (has_few_items(tiling_, problem_, hardware_)) balance();
    choose_stack();
  }

  void block_gradient() {
    choose_slice(kSliceRows / correlation_.taps);
    const int64_t band = correlation_.taps * tiling_.slice * vector_elements();
    choose_block(band);

    const int64_t most =
        std::clamp<int64_t>(kPanelBytes / element_bytes_ / vector_elements(), 144, 256);
    shrink_region_while([&] {
      const int64_t positions = volume(tiling_.region);
      return positions > most ||
             (positions > 48 &&
              halo_size(tiling_.region) + positions * tiling_.panels_pitch > l2_ / 2);
    });

    // Few pieces cannot keep every thread busy, so their regions are shared out too.
    const int64_t least_regions = tiling_.lanes == Lanes::kPacked ? 2 : 1;
    const int64_t wanted = hardware_.wanted_items(kItemsPerThread);
    const auto pieces = [&] { return tiling_.blocks() * tiling_.slices(); };
    shrink_region_while([&] { return tiling_.regions() < least_regions; });
    const auto possible_splits = [&] {
      return std::max<int64_t>(1, tiling_.regions() / (least_regions * least_regions));
    };
    while (pieces() * possible_splits() < wanted && halve_block()) {
    }
    shrink_region_while([&] {
      return hardware_.has_many_threads() && pieces() * possible_splits() < wanted / 2 &&
             volume(tiling_.region) > 32;
    });
    tiling_.prefetches = has_distant_pixels() && correlation_.taps == 1;
    const int64_t most_splits = possible_splits();
    tiling_.splits = std::min(most_splits, ceil_div(wanted, pieces()));
    while (pieces() * tiling_.splits % hardware_.threads != 0 && hardware_.grain == 1 &&
           pieces() * tiling_.splits < 2 * wanted && tiling_.splits < most_splits) {
      ++tiling_.splits;
    }
  }

 private:
  int64_t vector_elements() const { return tiling_.vectors * tiling_.lane_count; }

  // Each item has a halo and tables of its own, which a short one cannot pay for.
  int64_t items_per_thread() const {
    constexpr double kLeastItemProducts = 60000;  // of vectors
    const double products = problem_.multiplies() / real(tiling_.lane_count * hardware_.threads);
    return static_cast<int64_t>(
        std::clamp(products / kLeastItemProducts, 2.0, real(kItemsPerThread)));
  }

  // Few items seldom share out evenly, so it tries a few finer cuts.
  void balance() {
    constexpr int kFinerRegions = 3;
    constexpr int kFinerBlocks = 4;
    Tiling best = tiling_;
    double least = elapsed_cycles(best, problem_, hardware_);
    const int64_t panels = tiling_.block_panels;
    const bool is_by_blocks = tiling_.blocks_outermost;
    for (int finer = 0; finer <= kFinerRegions; ++finer) {
      tiling_.block_panels = panels;
      for (int narrower = 0; narrower <= kFinerBlocks; ++narrower) {
        set_pitches();
        for (const bool by_blocks : {is_by_blocks, false}) {
          tiling_.blocks_outermost = by_blocks;
          if (const double cycles = elapsed_cycles(tiling_, problem_, hardware_); cycles < least) {
            least = cycles;
            best = tiling_;
          }
        }
        if (tiling_.block_panels == 1) break;
        tiling_.block_panels = even_piece(tiling_.group_panels(), tiling_.block_panels - 1);
      }
      const auto axis = std::ranges::find_if(tiling_.region, [](int64_t n) { return n > 1; });
      if (axis == tiling_.region.end()) break;
      *axis = even_piece(correlation_.positions[axis - tiling_.region.begin()], *axis - 1);
    }
    tiling_ = best;
  }

  // The images of a training step seldom stay in a cache, since it has so many others.
  bool has_distant_pixels() const {
    const bool may_train = problem_.batch > 1 || problem_.pass != Pass::kFprop;
    return !tiling_.on_amx &&
           (may_train ? image_bytes(problem_) > kLeastFetchedBytes : outgrows_the_caches(problem_));
  }

  // A stack's sources and results stay in L1.
  void choose_stack() {
    const int64_t depth = correlation_.taps * tiling_.steps(tiling_.slice);
    tiling_.prefetches = has_distant_pixels() && !tiling_.packs_in_cache();
    if (tiling_.on_amx || depth > kMaxPiecewiseTerms) return;
    const int64_t row = tiling_.halo_channels() + tiling_.block_sums(1) / tiling_.rows;
    tiling_.stack = std::max<int64_t>(kStackBytes / element_bytes_ / (row * tiling_.rows), 1);
  }

  // Slices end on cache lines, and so on vectors.
  void choose_slice(int64_t most) {
    const int64_t line = kLineBytes / element_bytes_;
    const bool whole = tiling_.lanes == Lanes::kGroups || tiling_.unfolds;
    tiling_.slice = whole ? correlation_.sources : even_piece(correlation_.sources, most, line);
  }

  // Where each region packs the filter again, the slice gives way to the halo before regions do.
  void thin_the_slice() {
    constexpr int64_t kThinEnough = 48;
    set_pitches();
    while (halo_size(tiling_.region) > l2_ / 4 && tiling_.slice > kThinEnough &&
           tiling_.slices() < kMaxRounds / 4) {
      choose_slice(tiling_.slice / 2);
      set_pitches();
    }
  }

  // Fills a cache with the weights of one panel and phase at a time: the panels of a group first,
  // then phases, then other groups.
  void choose_block(int64_t band) {
    constexpr int64_t kMaxBands = 256;
    constexpr int64_t kMaxGroupedChannels = 128;
    const bool depthwise = tiling_.lanes == Lanes::kGroups;
    const int64_t budget = depthwise ? kDepthwiseBytes / element_bytes_ : l2_ * 35 / 100;
    const int64_t max_columns = depthwise ? 1024 : 256;
    int64_t room = std::clamp<int64_t>(budget / band, 1, kMaxBands);
    tiling_.block_panels =
        even_piece(tiling_.group_panels(), std::min(room, max_columns / tiling_.panel_columns()));
    room /= tiling_.block_panels;
    tiling_.block_phases = even_piece(correlation_.phases, room);
    room /= tiling_.block_phases;
    if (tiling_.broadcasts() && !tiling_.unfolds && !tiling_.on_amx && tiling_.slices() == 1 &&
        tiling_.block_panels == tiling_.group_panels()) {
      const int64_t widest = std::max(correlation_.sources, correlation_.targets);
      tiling_.block_groups =
          even_piece(tiling_.groups(), std::min(room, kMaxGroupedChannels / widest));
    }
    set_pitches();
  }

  bool halve_block() {
    for (int64_t* size : {&tiling_.block_groups, &tiling_.block_phases, &tiling_.block_panels}) {
      if (*size == 1) continue;
      *size = ceil_div(*size, 2);
      set_pitches();
      return true;
    }
    return false;
  }

  void set_pitches() {
    const int64_t lead = (tiling_.block_groups - 1) * correlation_.targets;
    tiling_.pixel_pitch =
        tiling_.unfolds ? tiling_.halo_channels() : spread(tiling_.halo_channels(), element_bytes_);
    tiling_.panels_pitch =
        spread(round_up(lead, tiling_.lane_count) + tiling_.block_panels * vector_elements(),
               element_bytes_);
  }

  bool can_read_in_place() const {
    const bool whole_vectors =
        tiling_.broadcasts() ||
        (tiling_.lanes == Lanes::kReduction && correlation_.sources % tiling_.lane_count == 0);
    return (problem_.type == accumulator_of(problem_.type) || tiling_.lanes == Lanes::kPacked) &&
           whole_vectors && tiling_.runs.bytes == 0 && problem_.pads_with_zeros() &&
           std::ranges::none_of(correlation_.dims, &Dim::reads_padding);
  }

  // Saturates, since the first regions tried are as large as the whole tensor times its taps.
  int64_t halo_size(const Coordinates& region) const {
    auto size = static_cast<double>(tiling_.pixel_pitch);
    for (int i = 0; i < kAxes; ++i) {
      size *= static_cast<double>(slots_for(correlation_.dims[i], region[i]));
    }
    if (tiling_.unfolds) size += real(volume(region)) * real(tiling_.unfolded_pitch());
    return static_cast<int64_t>(std::min(size, 0x1p60));
  }

  // Halo slots per position along one axis. Each row also pays for starting a new stream.
  double overhead(int axis, int64_t extent) const {
    const double restart =
        axis == kAxes - 1 ? kNewRowBytes / static_cast<double>(element_bytes_ * tiling_.pixel_pitch)
                          : 0;
    return (static_cast<double>(slots_for(correlation_.dims[axis], extent)) + restart) /
           static_cast<double>(extent);
  }

  template <class Predicate>
  void shrink_region_while(const Predicate& too_large) {
    shrink_while(
        tiling_.region, correlation_.positions,
        [&](int axis, int64_t extent) { return overhead(axis, extent); }, too_large);
  }

  const Problem& problem_;
  const Correlation& correlation_;
  Tiling& tiling_;
  const Hardware& hardware_;
  int64_t element_bytes_;
  int64_t l2_;  // in elements
};

}  // namespace

Tiling Tiling::cheapest(const Problem& problem, const Hardware& hardware, const Form& form) {
  Tiling tiling{.correlation = Correlation(problem, form.transposed),
                .lanes = form.lanes,
                .unfolds = form.unfolds,
                .on_amx = form.on_amx,
                .step_run = form.on_amx && problem.pass != Pass::kWgrad ? kAmxSide : 1,
                .lane_count = hardware.lanes(problem.type)};
  join_rows(problem, tiling.correlation);
  if (form.lanes == Lanes::kPacked && problem.pass != Pass::kWgrad) pack_terms(problem, tiling);
  tiling.may_halve = gains_from_halves(tiling, problem);
  tiling.region = tiling.correlation.positions;
  using Option = std::pair<double, Tiling>;
  List<Option> options;
  for (tiling.vectors = 1; tiling.vectors <= kMaxVectors; ++tiling.vectors) {
    // Each operand then takes a second register for its odd bytes.
    const bool splits_bytes = form.lanes == Lanes::kPacked && hardware.splits_bytes;
    // With few registers, the mask that offsets the bytes costs a row.
    const int reserved = splits_bytes ? tiling.vectors + 3
                                      : form.lanes == Lanes::kPacked && hardware.registers == 16;
    tiling.rows = form.on_amx ? kAmxStrips * kAmxSide
                              : max_rows(hardware.registers - reserved, tiling.vectors);
    if ((splits_bytes && tiling.vectors > 2) || (form.on_amx && tiling.vectors > kAmxVectors))
      break;
    tiling.slice = tiling.correlation.sources;
    tiling.block_panels = tiling.group_panels();
    const double narrowness =
        tiling.broadcasts() && !form.on_amx ? hardware.narrowness(tiling.vectors) : 1;
    options.emplace_back(tiling.work(problem).cycles() * narrowness * unevenness(tiling), tiling);
    if (tiling.panel_columns() >= tiling.group_columns()) break;
  }

  const auto cheapest_option = [&] { return std::ranges::min(options, {}, &Option::first); };
  auto [least, best] = cheapest_option();
  Blocker blocker(problem, hardware, best);
  problem.pass == Pass::kWgrad ? blocker.block_gradient() : blocker.block_correlation();
  if (problem.pass == Pass::kWgrad || !has_few_items(best, problem, hardware)) return best;

  // A register tile that is nearly as fast may cut the columns more evenly.
  std::erase_if(options,
                [&, least = least](const Option& each) { return each.first > kNearly * least; });
  for (auto& [cycles, each] : options) {
    if (each.vectors == best.vectors) {
      each = best;
    } else {
      Blocker(problem, hardware, each).block_correlation();
    }
    cycles = elapsed_cycles(each, problem, hardware) * unevenness(each);
  }
  return cheapest_option().second;
}

Work Tiling::work(const Problem& problem) const {
  Work work{.bookkeeping = kSetupCycles};
  const auto add_panels = [&](int64_t count, int64_t columns) {
    const Work panel = panel_work(*this, problem.pass, columns);
    work.products += real(groups() * count) * panel.products;
    work.images += real(groups() * count) * panel.images;
    work.bookkeeping += real(groups() * count) * panel.bookkeeping;
  };
  add_panels(group_columns() / panel_columns(), panel_columns());
  if (const int64_t ragged = group_columns() % panel_columns()) add_panels(1, ragged);
  if (lanes == Lanes::kPacked && problem.pass == Pass::kWgrad)
    work.products /= 2;                               // two regions at once
  if (lanes == Lanes::kGroups) work.products *= 1.6;  // each FMA waits for a load from L2
  if (lanes != Lanes::kPacked && problem.type == DType::kInt8) work.products *= 1.5;  // no FMA
  // Each block of a group copies the pixels again.
  const double copies = lanes == Lanes::kGroups ? 1 : real(ceil_div(group_panels(), block_panels));
  if (unfolds) {
    work.images += real(groups()) * copies *
                   real(volume(correlation.positions) * correlation.taps) *
                   (1 + real(correlation.sources) / real(lane_count));
  }

  // Halos are filled by vectors. Picking lanes takes a shuffle, which narrow vectors lack.
  const bool picks = lanes == Lanes::kGroups && !one_to_one();
  const double pick_cycles = lane_count >= 8 ? 4 / real(lane_count) : 1;
  const double pixel =
      picks ? real(correlation.sources * group_panels() * panel_columns()) * pick_cycles
            : real(correlation.groups * correlation.sources) / real(lane_count);
  // Packing a vector of weights takes a copy, its share of a transpose, or a load for each lane.
  const bool is_dgrad = correlation.dims.back().transposed;
  const bool along_w =
      lanes == Lanes::kReduction ? is_dgrad != problem.transposed_filter : !is_dgrad;
  const double scattered = lanes == Lanes::kReduction ? 2 * real(lane_count) : 4;
  const double tap_vectors = real(groups() * group_panels() * vectors * steps(correlation.sources));
  const double tap_copies =
      real(groups() * slices() * (lanes == Lanes::kReduction ? group_columns() : group_panels()));
  const double calls = problem.pass == Pass::kWgrad ? 0 : tap_copies * kCopyCallCycles;
  work.filter = (tap_vectors * (along_w ? 2 : scattered) + calls) *
                real(taps_used(*this, problem.pass) * (packs_in_cache() ? regions() : splits));
  if (problem.is_prepared) work.filter = 0;
  double pixels = real(regions());
  for (int i = 0; i < kAxes; ++i) pixels *= real(slots_for(correlation.dims[i], region[i]));
  const double bytewise = runs.bytes > 0 ? kWordCycles * real(correlation.sources) : 0;
  work.images += in_place ? 0 : copies * pixels * (pixel + bytewise + 1);
  return work;
}

int64_t Tiling::scratch_elements(const Problem& problem, int threads) const {
  const int64_t positions = volume(region);
  int64_t shared = 0;
  int64_t own = in_place ? 0 : halo_reach(Halo(correlation.dims, region, pixel_pitch));
  if (unfolds) own += positions * unfolded_pitch();
  if (problem.pass == Pass::kWgrad) {
    const int64_t piece = block_sums(correlation.taps * slice);
    own = (own + panel_rows() * panels_pitch) * (lanes == Lanes::kPacked ? 2 : 1) + 2 * piece;
    if (on_amx) own += rows * panel_rows();
    if (splits > 1) shared = splits * blocks() * slices() * piece;
  } else {
    own += block_sums(kept_rows()) + round_size();
    shared = shared_filter_size();
  }
  return shared + threads * own;
}

}  // namespace jaxconv::cpu
