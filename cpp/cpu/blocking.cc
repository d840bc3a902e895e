#include "cpu/blocking.h"

#include <algorithm>

#include "cpu/patch.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kItemsPerThread = 8;  // the last item's wait is then a small part of the whole
constexpr int64_t kChunkDepth = 640;    // steps between visits to the sums
constexpr int64_t kChunkRows = 288;     // wgrad: rows that share one copy of the target
constexpr int64_t kMaxPositions = 1024;
constexpr int64_t kStripBytes = 8 << 10;       // wgrad: a box of one strip, which stays in L1
constexpr int64_t kDepthwiseBytes = 12 << 10;  // a block of depthwise weights, likewise
constexpr double kNewRowBytes = 2048;          // starting a row costs as much as copying this

// The size of the fewest equal pieces of about `most` or less that cover `total`.
int64_t even_piece(int64_t total, int64_t most, int64_t multiple = 1) {
  const int64_t pieces = ceil_div(total, std::max(most, multiple));
  return std::min(total, round_up(ceil_div(total, pieces), multiple));
}

class Blocker {
 public:
  Blocker(const Problem& problem, const Hardware& hardware, Tiling& tiling)
      : problem_(problem),
        correlation_(tiling.correlation),
        tiling_(tiling),
        threads_(hardware.threads),
        element_bytes_(bytes_of(accumulator_of(problem.type))),
        l2_(hardware.l2_bytes / element_bytes_) {}

  void block_correlation() {
    const int64_t phase_taps = ceil_div(correlation_.taps, correlation_.phases);
    choose_chunk(kChunkDepth / phase_taps * (tiling_.lanes == Lanes::kReduction ? 4 : 1));
    const int64_t panel = phase_taps * tiling_.steps(tiling_.chunk) * vector_elements();
    choose_block(panel);
    // One or two long copies stream better than a tile's short rows do.
    tiling_.in_place = tiling_.blocks() > 2 && can_read_in_place();
    tiling_.blocks_outermost = tiling_.lanes != Lanes::kGroups && problem_.w_size() > l2_ / 2;

    shrink_box_while([&] {
      const int64_t positions = volume(tiling_.box);
      return positions > kMaxPositions || (!tiling_.in_place && patch_size() > l2_ / 4) ||
             (tiling_.chunks() > 1 && tiling_.block_sums(positions) > l2_ / 4);
    });

    // Boxes give way first, as long as each still pays for fetching its block's weights.
    const auto too_few = [&](int64_t per_thread) {
      return threads_ > 1 && tiling_.boxes() * tiling_.blocks() < per_thread * threads_;
    };
    shrink_box_while([&] { return too_few(kItemsPerThread) && volume(tiling_.box) > 128; });
    while (too_few(kItemsPerThread) && halve_block()) {
    }
    shrink_box_while([&] { return too_few(2) && volume(tiling_.box) > 2 * int64_t{tiling_.rows}; });
  }

  void block_gradient() {
    choose_chunk(kChunkRows / correlation_.taps);
    const int64_t panel = correlation_.taps * tiling_.chunk * vector_elements();
    choose_block(panel);

    const int64_t most =
        std::clamp<int64_t>(kStripBytes / element_bytes_ / vector_elements(), 96, 512);
    shrink_box_while([&] {
      const int64_t positions = volume(tiling_.box);
      return positions > most ||
             (positions > 48 && patch_size() + positions * tiling_.strips_pitch > l2_ / 2);
    });

    // Few pieces cannot keep every thread busy, so their boxes are shared out too.
    const int64_t wanted = threads_ == 1 ? 1 : kItemsPerThread * threads_;
    const auto pieces = [&] { return tiling_.blocks() * tiling_.chunks(); };
    while (pieces() * tiling_.boxes() < wanted && halve_block()) {
    }
    tiling_.splits = std::min(tiling_.boxes(), ceil_div(wanted, pieces()));
    while (pieces() * tiling_.splits % threads_ != 0 && pieces() * tiling_.splits < 2 * wanted &&
           tiling_.splits < tiling_.boxes()) {
      ++tiling_.splits;
    }
  }

 private:
  int64_t vector_elements() const { return tiling_.vectors * tiling_.lane_count; }

  // Chunks end on cache lines, and so on vectors.
  void choose_chunk(int64_t most) {
    const int64_t line = kLineBytes / element_bytes_;
    const bool whole = tiling_.lanes == Lanes::kGroups;
    tiling_.chunk = whole ? correlation_.sources : even_piece(correlation_.sources, most, line);
  }

  // Fills a cache with panels of this size: the strips of a group first, then phases, then other
  // groups.
  void choose_block(int64_t panel) {
    constexpr int64_t kMaxPanels = 256;
    constexpr int64_t kMaxGroupedChannels = 128;
    const bool depthwise = tiling_.lanes == Lanes::kGroups;
    const int64_t budget = depthwise ? kDepthwiseBytes / element_bytes_ : l2_ * 35 / 100;
    const int64_t max_columns = depthwise ? 1024 : 256;
    int64_t room = std::clamp<int64_t>(budget / panel, 1, kMaxPanels);
    tiling_.block_strips =
        even_piece(tiling_.group_strips(), std::min(room, max_columns / tiling_.strip_columns()));
    room /= tiling_.block_strips;
    tiling_.block_phases = even_piece(correlation_.phases, room);
    room /= tiling_.block_phases;
    if (tiling_.lanes == Lanes::kOutputs && tiling_.chunks() == 1 &&
        tiling_.block_strips == tiling_.group_strips()) {
      const int64_t widest = std::max(correlation_.sources, correlation_.targets);
      tiling_.block_groups =
          even_piece(tiling_.groups(), std::min(room, kMaxGroupedChannels / widest));
    }
    set_pitches();
  }

  bool halve_block() {
    for (int64_t* size : {&tiling_.block_groups, &tiling_.block_phases, &tiling_.block_strips}) {
      if (*size == 1) continue;
      *size = ceil_div(*size, 2);
      set_pitches();
      return true;
    }
    return false;
  }

  // An odd number of cache lines per pixel spreads consecutive pixels over all of L1's sets.
  void set_pitches() {
    const int64_t line = kLineBytes / element_bytes_;
    const auto spread = [&](int64_t size) { return size % (2 * line) == 0 ? size + line : size; };
    tiling_.pixel_pitch = spread(tiling_.patch_channels());
    tiling_.strips_pitch =
        spread(round_up((tiling_.block_groups - 1) * correlation_.targets, tiling_.lane_count) +
               tiling_.block_strips * vector_elements());
  }

  bool can_read_in_place() const {
    const bool whole_vectors =
        tiling_.lanes == Lanes::kOutputs ||
        (tiling_.lanes == Lanes::kReduction && correlation_.sources % tiling_.lane_count == 0);
    return problem_.type == accumulator_of(problem_.type) && whole_vectors &&
           std::ranges::none_of(correlation_.slides, &Slide::reads_padding);
  }

  // Saturates, since the first boxes tried are as large as the whole tensor times its taps.
  int64_t patch_size() const {
    auto size = static_cast<double>(tiling_.pixel_pitch);
    for (int i = 0; i < kAxes; ++i) {
      size *= static_cast<double>(slots_for(correlation_.slides[i], tiling_.box[i]));
    }
    return static_cast<int64_t>(std::min(size, 0x1p60));
  }

  // Patch slots per position along one axis. Each row also pays for starting a new stream.
  double overhead(int axis, int64_t extent) const {
    const double restart =
        axis == kAxes - 1 ? kNewRowBytes / static_cast<double>(element_bytes_ * tiling_.pixel_pitch)
                          : 0;
    return (static_cast<double>(slots_for(correlation_.slides[axis], extent)) + restart) /
           static_cast<double>(extent);
  }

  // Cuts along the axis where it adds the least halo, the outermost among equals.
  template <class Predicate>
  void shrink_box_while(const Predicate& too_large) {
    while (volume(tiling_.box) > 1 && too_large()) {
      int best_axis = 0;
      int64_t best_extent = 0;
      double least_loss = 0;
      for (int i = 0; i < kAxes; ++i) {
        const int64_t now = tiling_.box[i];
        if (now == 1) continue;
        const int64_t next = even_piece(correlation_.positions[i], now * 3 / 4);
        const double loss = (overhead(i, next) / overhead(i, now) - 1) /
                            (static_cast<double>(now) / static_cast<double>(next) - 1);
        if (best_extent > 0 && loss >= least_loss) continue;
        best_axis = i;
        best_extent = next;
        least_loss = loss;
      }
      tiling_.box[best_axis] = best_extent;
    }
  }

  const Problem& problem_;
  const Correlation& correlation_;
  Tiling& tiling_;
  int64_t threads_;
  int64_t element_bytes_;
  int64_t l2_;  // in elements
};

}  // namespace

void choose_blocking(const Problem& problem, const Hardware& hardware, Tiling& tiling) {
  tiling.box = tiling.correlation.positions;
  Blocker blocker(problem, hardware, tiling);
  if (problem.pass == Pass::kWgrad) return blocker.block_gradient();
  blocker.block_correlation();
}

int64_t scratch_bytes(const Problem& problem, const Hardware& hardware, const Tiling& tiling) {
  const Correlation& correlation = tiling.correlation;
  const int64_t positions = volume(tiling.box);
  int64_t shared = 0;
  int64_t own =
      tiling.in_place ? 0 : Patch(correlation.slides, tiling.box, tiling.pixel_pitch).size();
  if (problem.pass == Pass::kWgrad) {
    const int64_t piece = tiling.block_sums(correlation.taps * tiling.chunk);
    own += positions * tiling.strips_pitch + 2 * piece;
    if (tiling.splits > 1) shared = tiling.splits * tiling.blocks() * tiling.chunks() * piece;
  } else {
    own += tiling.block_sums(tiling.chunks() > 1 ? positions : 1);
    shared = tiling.groups() * tiling.group_strips() * tiling.packed_strip_size() +
             problem.result_channels();
  }
  return (shared + hardware.threads * own) * bytes_of(accumulator_of(problem.type));
}

}  // namespace jaxconv::cpu
