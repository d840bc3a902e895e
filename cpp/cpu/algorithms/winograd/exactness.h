// Winograd mixes the pixels of a tile, so every output has a rounding error in proportion to the
// tile's largest pixel, where a plain sum's goes by its own window. These find the places where
// that would break a promise.
//
// As a share of the largest pixel times the sum of the weights' magnitudes, the error reaches
// 1.5e-6 if all terms have one sign, and 6e-6 * sqrt(largest weight / that sum) otherwise. The
// two limits below keep both under 1e-5 of the same figure for the output's own window.
//
// That figure takes all channels alike, so a large channel with small weights could hide an outlier
// in another. A second check therefore weighs each channel by its share of the outputs' weights.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/algorithms/winograd/windows.h"

namespace jaxconv::cpu {

inline constexpr int kMaxSpread = 4;       // a tile's largest pixel over a window's
inline constexpr int kMinWeightShare = 6;  // the sum of an output's weights over the largest
// The weighted size of a tile over a window's. In trained ResNets it stays under 7, and under 16
// for nearly all single pixels.
inline constexpr int kMaxWeightedSpread = 16;
// A channel has its mean share, unless that is further than this from its share in some output.
inline constexpr int kMaxShareSpread = 4;

// Whether one replica counts, or has a masked or a sparse filter. Ordinary weights show within a
// few elements that it does not.
bool needs_plain_sums(const Call& call);

// Whether so many of a few sampled tiles need plain sums that another algorithm is faster.
// It never is in a batch, where one sample must not decide how another is rounded. Nor is a
// small layer sampled, since that would take a tenth of its time.
template <class Acc>
bool is_mostly_rough(const Call& call, const Winograd& plan, const Kernels<Acc>& kernels);

// Within this range, no transform or product overflows or comes near the subnormal numbers.
template <class Acc>
bool is_moderate(Acc magnitude) {
  return magnitude >= Acc{0x1p-70} && magnitude <= Acc{0x1p50};
}

// What the checks need of one piece of the filter. It lies in the piece, after the points.
template <class Acc>
class Weighting {
 public:
  Weighting(const Winograd& plan, const Points& filter)
      : first_(filter.part_pitch), pitch_(round_up(plan.slice, kLineBytes / sizeof(Acc))) {}

  // The weight of each channel in a tile's error, and in a window's size times the allowed spread.
  auto* in_errors(auto* piece) const { return piece + first_; }
  auto* in_windows(auto* piece) const { return piece + first_ + pitch_; }
  // It is zero if Winograd's sums are never accurate enough with these weights.
  auto& suits(auto* piece) const { return piece[first_ + 2 * pitch_]; }

 private:
  int64_t first_;
  int64_t pitch_;
};

// Finds the weighting of a piece from its weights. For one thread.
template <class Acc>
class FilterInspector {
 public:
  FilterInspector(const Winograd& plan, const Points& filter, const Kernels<Acc>& kernels)
      : plan_(plan),
        kernels_(kernels),
        weighting_(plan, filter),
        weights_(plan.slice * plan.block),
        by_column_(2 * plan.block),
        totals_(plan.slice) {}

  void start() { std::fill_n(by_column_.data(), 2 * plan_.block, Acc{0}); }

  // Takes [tap][source][column] of those sources and columns of the piece, in whole vectors.
  void add(const Acc* values, int64_t tap_pitch, Range sources, Range columns) {
    Acc* const totals = by_column_.data() + columns.begin;
    kernels_.weigh({values, plan_.correlation.taps, tap_pitch, sources.size(), columns.size(),
                    weights_.data() + sources.begin * plan_.block + columns.begin, plan_.block,
                    totals, totals + plan_.block});
  }

  void finish(int64_t sources, int64_t columns, Acc* piece) {
    Acc* const scales = by_column_.data();
    const Acc* const largest = scales + plan_.block;
    bool suits = true;
    Acc outputs = 0;
    for (int64_t i = 0; i < columns; ++i) {
      const bool is_even = scales[i] >= kMinWeightShare * largest[i] && is_moderate(largest[i]);
      suits &= is_even || largest[i] == 0;
      scales[i] = is_even ? 1 / scales[i] : 0;
      outputs += is_even;
    }
    weighting_.suits(piece) = suits;

    Acc* const most = weighting_.in_errors(piece);
    Acc* const least = weighting_.in_windows(piece);
    const bool has_shares = suits && outputs > 0;
    const int64_t known = has_shares ? sources : 0;
    kernels_.find_shares({weights_.data(), plan_.block, known, round_up(columns, plan_.gemm.lanes),
                          scales, least, totals_.data(), most});
    for (int64_t i = 0; i < known; ++i) {
      const Acc mean = totals_.data()[i] / outputs;
      most[i] = std::max(mean, most[i] / kMaxShareSpread);
      least[i] = kMaxWeightedSpread * std::min(mean, least[i] * kMaxShareSpread);
    }
    const int64_t padded = round_up(sources, plan_.gemm.lanes);
    for (Acc* each : {most, least}) std::fill(each + known, each + padded, Acc{0});
  }

 private:
  const Winograd& plan_;
  const Kernels<Acc>& kernels_;
  Weighting<Acc> weighting_;
  AlignedArray<Acc> weights_;    // summed over the taps
  AlignedArray<Acc> by_column_;  // the totals of those, and then the largest single weights
  AlignedArray<Acc> totals_;     // of each source's shares
};

// What is known of a tile's outputs before any weights are.
struct Exceptions {
  OutputMask blank = 0;    // their windows hold only zeros
  OutputMask rough = 0;    // they need plain sums
  OutputMask lost = 0;     // their windows hold a NaN, which any algorithm hands on
  OutputMask regular = 0;  // Winograd's sums serve them, unless the weights say otherwise
};

// For one thread.
template <class Acc>
class TileInspector {
 public:
  TileInspector(const Winograd& plan, const TileWindows& windows, const Kernels<Acc>& kernels,
                DType type)
      : plan_(plan),
        windows_(windows),
        kernels_(kernels),
        largest_(kernels.largest[reads_bfloat16(plan, type, plan.correlation.sources)]),
        targets_(plan, false),
        pitch_(plan.sizes_pitch()),
        spare_(pitch_),
        by_pixel_(windows.pixels) {}

  // `pixels` points to the channels of each pixel that the tile reads. The rows of `sizes` get each
  // channel's largest magnitude in the tile, and for each probe a lower bound of that in the
  // windows that it serves.
  Exceptions inspect(int64_t tile, const void* const* pixels, Acc* sizes) {
    const Acc top = largest({pixels, pixels + windows_.pixels}, sizes);
    if (top == 0) return {.blank = windows_.all_outputs()};
    const bool is_safe = is_moderate(top);
    const auto keeps_up = [&](Acc size) { return is_safe && kMaxSpread * size >= top; };
    Acc* row = sizes;
    const auto probe = [&](int64_t at) { return largest({pixels + at, 1}, row += pitch_); };
    if (std::ranges::all_of(windows_.probes, keeps_up, probe))
      return {.regular = windows_.all_outputs()};

    // At the image's end a probe may be padding, so its outputs try all pixels that they share.
    const OutputMask inside = targets_.mask_of(tile);
    const auto note_shared_pixels = [&](OutputMask outputs) {
      bool all_keep_up = true;
      row = sizes;
      for (const OutputMask served : windows_.served)
        all_keep_up &= keeps_up(largest_in_common(served & outputs, pixels, row += pitch_));
      return all_keep_up;
    };
    if (note_shared_pixels(inside)) return {.regular = inside};

    for (int64_t at = 0; at < windows_.pixels; ++at) {
      const bool is_padding = at > 0 && pixels[at] == pixels[at - 1];
      by_pixel_[at] = is_padding ? by_pixel_[at - 1] : largest({pixels + at, 1}, spare_.data());
    }
    Exceptions found;
    for (OutputMask left = inside; left != 0; left &= left - 1) {
      Acc size = 0;
      bool has_nan = false;
      for_each_pixel(left, [&](int64_t at) {
        size = std::max(size, by_pixel_[at]);
        has_nan |= std::isnan(by_pixel_[at]);
      });
      OutputMask& irregular = size == 0 ? found.blank : found.rough;
      (has_nan ? found.lost : keeps_up(size) ? found.regular : irregular) |= left & -left;
    }
    note_shared_pixels(found.regular);
    return found;
  }

  // Which of those outputs need plain sums once the channels of a slice are weighed. `find_pixels`
  // is called only if the probes leave a doubt.
  OutputMask weigh(OutputMask outputs, const Acc* sizes, Range sources, const Acc* in_errors,
                   const Acc* in_windows, const auto& find_pixels) {
    Comparison<Acc> comparison{.rows = sizes + pitch_ + sources.begin,
                               .count = std::ssize(windows_.probes),
                               .pitch = pitch_,
                               .columns = sources.size(),
                               .row_weights = in_windows,
                               .bound = sizes + sources.begin,
                               .bound_weights = in_errors};
    if (outputs == 0 || kernels_.outweighs(comparison)) return 0;

    const void* const* const pixels = find_pixels();
    comparison.rows = spare_.data();
    comparison.count = 1;
    OutputMask rough = 0;
    for (; outputs != 0; outputs &= outputs - 1) {
      some_.clear();
      for_each_pixel(outputs, [&](int64_t at) { some_.push_back(pixels[at]); });
      largest_(some_.data(), std::ssize(some_), sources.begin, sources.size(), spare_.data());
      if (!kernels_.outweighs(comparison)) rough |= outputs & -outputs;
    }
    return rough;
  }

 private:
  Acc largest(std::span<const void* const> pixels, Acc* by_channel) const {
    return largest_(pixels.data(), std::ssize(pixels), 0, plan_.correlation.sources, by_channel);
  }

  // Of the first output's window.
  void for_each_pixel(OutputMask outputs, const auto& visit) const {
    const auto [origin, phase] = windows_.outputs[std::countr_zero(outputs)];
    for (const TileWindows::Tap& tap : windows_.taps[phase]) visit(origin + tap.pixel);
  }

  // Among the pixels that are in the windows of all those outputs. With none, it limits nothing.
  Acc largest_in_common(OutputMask outputs, const void* const* pixels, Acc* by_channel) {
    constexpr Acc kHuge = 0x1p60;
    if (outputs == 0) {
      std::fill_n(by_channel, pitch_, kHuge);
      return kHuge;
    }
    some_.clear();
    for_each_pixel(outputs, [&](int64_t at) {
      if ((outputs & ~windows_.readers[at]) == 0) some_.push_back(pixels[at]);
    });
    return largest(some_, by_channel);
  }

  const Winograd& plan_;
  const TileWindows& windows_;
  const Kernels<Acc>& kernels_;
  std::decay_t<decltype(Kernels<Acc>::largest[0])> largest_;
  TileFinder targets_;
  int64_t pitch_;
  AlignedArray<Acc> spare_;  // one row of sizes
  List<Acc> by_pixel_;       // the largest magnitude of each
  List<const void*> some_;
};

}  // namespace jaxconv::cpu
