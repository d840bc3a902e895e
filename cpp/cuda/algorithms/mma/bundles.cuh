// What the mma halo kernels share: where the elements of a bundle's matrices are. See bundles.h.
#pragma once

#include <ptx.cuh>

#include "cuda/algorithms/mma/bundles.h"
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/halo.cuh"

namespace jaxconv::cuda {

struct BundleParams {
  const void* source;
  const void* other;  // w, or wgrad's dy
  uint32_t* packed;
  Results results;
  Bundles bundles;
  BundleLayout layout;
  Divisor replicas;
  int sharers;
  int first_split;
  int all_splits;  // a block takes every all_splits-th tile
  int filters;
};

template <class T>
inline constexpr int kChunk = kAccessBytes / sizeof(T);

// One element of the depth.
struct Term {
  int tap[kTunedRank];  // counted from the first offset of any phase
  int source;           // within the bundle
  bool exists;
};

template <class T>
JAXCONV_DEVICE Term nth_term(const Bundles& bundles, int index) {
  int chunk = index / kChunk<T>;
  Term term{.tap = {}, .source = 0, .exists = chunk < bundles.depth_chunks};
  int pixel = bundles.chunks.pop(chunk) * kChunk<T> + index % kChunk<T>;
  term.source = bundles.sources.pop(pixel);
  term.exists &= pixel < bundles.run;
  JAXCONV_UNROLL
  for (int i = kTunedRank - 1; i >= 0; --i) term.tap[i] = bundles.taps[i].pop(chunk);
  term.tap[kRowAxis] = term.tap[kRowAxis] * bundles.run + pixel;
  return term;
}

// Where w has the weight of a term and a column, or -1 for one of the zeros that were put in.
JAXCONV_DEVICE int weight_index(const Bundles& bundles, int bundle, const Term& term, int column) {
  const Geometry& geometry = bundles.geometry;
  bool exists = term.exists && column < bundles.columns;
  int target_group = bundles.targets.pop(column);
  const Phase phase(geometry, column);
  int j[kTunedRank];
  JAXCONV_UNROLL
  for (int i = 0; i < kTunedRank; ++i) {
    j[i] = term.tap[i] - (phase.offset(i, 0) - bundles.reaches[i].first);
    exists &= within(j[i], phase.taps(i).value);
  }
  int group = term.source;
  const int source = geometry.sources.pop(group);
  const int target = geometry.targets.pop(target_group);
  if (!exists || group != target_group) return -1;

  const int inputs = (bundles.transposed ? geometry.targets : geometry.sources).value;
  const int outputs = (bundles.transposed ? geometry.sources : geometry.targets).value;
  return (phase.filter_tap(j) * inputs + (bundles.transposed ? target : source)) *
             geometry.filter_columns +
         (bundle * bundles.groups + group) * outputs + (bundles.transposed ? source : target);
}

// A chunk of the depth is at a position's offset in the staged source plus its own. Those beyond
// the depth are the first one again.
template <class T>
JAXCONV_DEVICE int chunk_offset(const BundleParams& params, int index) {
  const Term term = nth_term<T>(params.bundles, index * kChunk<T>);
  const Staging& source = params.layout.source;
  const int tap = term.tap[kRowAxis];
  const int pixel =
      params.bundles.run > 1 ? params.layout.halo.axes[kRowAxis].pitch.quotient(tap) : tap;
  if (!term.exists) return 0;
  return source.row_offset(0, term.tap[0], term.tap[1]) + source.pixel_offset(pixel) + term.source;
}

JAXCONV_DEVICE int position_offset(const BundleLayout& layout, int index) {
  const Position local = Tile::nth_local(layout.halo, index);
  return layout.source.row_offset(local.sample, local.at[0] * layout.halo.axes[0].stride,
                                  local.at[1] * layout.halo.axes[1].stride) +
         local.at[kRowAxis] * layout.source.pixel.pitch;
}

// Starts the copies of a tile's source, from a bundle on.
template <class T>
JAXCONV_DEVICE void stage_source(const BundleParams& params, const Tile& tile, int64_t replica,
                                 int bundle) {
  const Bundles& bundles = params.bundles;
  const Geometry& geometry = bundles.geometry;
  const int channel = bundle * bundles.sources.value;
  Region<T> region =
      tile.source(static_cast<const T*>(params.source) + replica * geometry.source_size + channel,
                  bundles.run * geometry.source_channels - channel, bundles.reaches);
  region.axes[kRowAxis].end = lesser(region.axes[kRowAxis].end, bundles.row_end);
  stage_chunks(shared_memory<T>(), params.layout.source, region);
}

template <class T, int kCount>
JAXCONV_DEVICE void round_if_tf32(uint32_t (&registers)[kCount]) {
  if constexpr (std::is_same_v<T, float> && kHasAmpereInstructions) {
    JAXCONV_UNROLL
    for (uint32_t& each : registers) each = round_to_tf32(each);
  }
}

}  // namespace jaxconv::cuda
