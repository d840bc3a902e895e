// Runs a tail, which jaxconv/_lowering/generated/source.py writes in this form:
//
//   struct Tail {
//     using Head = ...;  // the type to which the kernel's own sums are rounded
//     static constexpr int kSums = ...;
//     static constexpr int kRowSums = ...;
//     static constexpr bool kReadsImages = ...;
//     template <int kChannels, int kRows>
//     struct Body {
//       ...  // its arrays, of the kinds in tail_arrays.cuh
//       void for_each_array(visit);  // calls visit(array, its place in TailParams)
//       float row_term<k>(row, i, head, row_sums);  // of its k-th sum over a pixel's channels
//       void compute(row, i, unrounded head, head, row_sums, totals);  // for channel i of that row
//     };
//   };
//
// Its sums take three steps, each in a fixed order: a thread adds its rows, a block adds its
// threads' totals into a slot of the workspace, and a second kernel adds the slots.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/tail_arrays.cuh"

namespace jaxconv::cuda {

using Quad = Pack<float, kQuad>;

// The prebuilt kernels have `void` in its place.
template <class Tail>
inline constexpr bool kHasTail = !std::is_same_v<Tail, void>;

// A thread first asks for all the pixels of kRows rows, and only then computes with them. Where
// kRowLanes neighbouring lanes have all the channels of a pixel, a tail can sum over those too.
template <class Tail, int kChannels, int kRows, int kRowLanes = 0>
class TailRunner {
 public:
  using Values = Pack<float, kChannels>;

  // With a negative channel, it may be given only rows that do not exist.
  JAXCONV_DEVICE TailRunner(const TailParams& params, int64_t sample, int channel)
      : channels_(params.channels) {
    body_.for_each_array(
        [&](auto& array, int n) { array.open(params.arrays[n], sample, greater(channel, 0)); });
  }

  // Brings a pixel of its images into L2.
  JAXCONV_DEVICE void ask_for(int line) {
    body_.for_each_array([&](auto& array, int) { array.ask_for(line, channels_); });
  }

  // Row r is line(r). One that does not exist reads the first pixel.
  template <class Lines>
  JAXCONV_DEVICE void fetch(const Lines& line) {
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      lines_[r] = line(r);
      const int read = lines_[r].exists ? lines_[r].number : 0;
      body_.for_each_array([&](auto& array, int) { array.fetch(r, read, channels_); });
    }
  }

  // head(r) gives the kernel's own sums for a fetched row, as Values or stored as Tail::Head.
  template <class Head>
  JAXCONV_DEVICE void finish(const Head& head) {
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto sums = head(r);
      float row_sums[greater(Tail::kRowSums, 1)];
      sum_rows<0>(r, sums, row_sums);
      if (Tail::kSums > 0 && !lines_[r].exists) continue;
      JAXCONV_UNROLL
      for (int i = 0; i < kChannels; ++i)
        body_.compute(r, i, unrounded(sums, i), head_at(sums, i), row_sums, totals_);
      body_.for_each_array([&](auto& array, int) { array.write(lines_[r], channels_); });
    }
  }

  JAXCONV_DEVICE const Values& total(int sum) const { return totals_[sum]; }

  // Sum s goes to scratch[s * pitch], for the sums from `first` on that are fewer than `count`.
  JAXCONV_DEVICE void leave_totals(Values* scratch, int pitch, int first = 0,
                                   int count = Tail::kSums) const {
    JAXCONV_UNROLL
    for (int s = 0; s < count; ++s) store(scratch + s * pitch, totals_[first + s]);
  }

  JAXCONV_DEVICE void resume_totals(const Values* scratch, int pitch) {
    JAXCONV_UNROLL
    for (int s = 0; s < Tail::kSums; ++s) totals_[s] = load<Values>(scratch + s * pitch);
  }

 private:
  template <class Sums>
  JAXCONV_DEVICE static float unrounded(const Sums& sums, int i) {
    if constexpr (std::is_same_v<Sums, Values>) {
      return sums.at[i];
    } else {
      return widened<typename Tail::Head, kChannels>(sums).at[i];
    }
  }

  template <class Sums>
  JAXCONV_DEVICE static float head_at(const Sums& sums, int i) {
    const float sum = unrounded(sums, i);
    return std::is_same_v<Sums, Values> ? rounded<typename Tail::Head>(sum) : sum;
  }

  // Every lane gets the same bits, since each step adds the same two numbers in both lanes.
  template <int kSum, class Sums>
  JAXCONV_DEVICE void sum_rows(int row, const Sums& sums, float* row_sums) const {
    if constexpr (kSum < Tail::kRowSums) {
      static_assert(kRowLanes > 0, "this kernel's warps do not have whole pixels");
      float total = 0;
      JAXCONV_UNROLL
      for (int i = 0; i < kChannels; ++i)
        total = add(total, body_.template row_term<kSum>(row, i, head_at(sums, i), row_sums));
      total = lines_[row].exists ? total : 0;
      JAXCONV_UNROLL
      for (int mask = 1; mask < kRowLanes; mask *= 2) total = add(total, shuffle_xor(total, mask));
      row_sums[kSum] = total;
      sum_rows<kSum + 1>(row, sums, row_sums);
    }
  }

  int channels_;
  typename Tail::template Body<kChannels, kRows> body_;
  Line lines_[kRows];
  Values totals_[greater(Tail::kSums, 1)] = {};
};

// Where the totals of a channel go: nowhere if it is negative.
struct Slot {
  int index;
  int channel;
};

// Adds up scratch[sum][sharer][column] for `count` sums from `first` on. The threads are numbered
// from 0 modulo their count.
template <class Tail, class SlotOf>
JAXCONV_DEVICE void fill_slots(const TailParams& params, int64_t sample, const float* scratch,
                               int columns, int sharers, int threads, const SlotOf& slot_of,
                               int first = 0, int count = Tail::kSums) {
  JAXCONV_NO_UNROLL
  for (int i = thread_index() % threads; i < count * columns; i += threads) {
    const int sum = i / columns;
    const int column = i % columns;
    const Slot slot = slot_of(column);
    if (slot.channel < 0) continue;
    float total = 0;
    for (int sharer = 0; sharer < sharers; ++sharer)
      total += scratch[(sum * sharers + sharer) * columns + column];
    const int64_t row = (int64_t{slot.index} * params.samples + sample) * Tail::kSums + first + sum;
    params.partials[row * params.channels + slot.channel] = total;
  }
}

// A thread of a kernel whose blocks take a slab of channels each. See Slabs.
template <int kChannels>
class SlabThread {
 public:
  // Takes the slab off `block`.
  JAXCONV_DEVICE SlabThread(const TailParams& params, const Slabs& slabs, int& block)
      : params_(params),
        slabs_(slabs),
        first_channel_(slabs.count.pop(block) * slabs.units.value * kChannels),
        sharer_(thread_index()),
        unit_(slabs.units.pop(sharer_)) {}

  JAXCONV_DEVICE int sharer() const { return sharer_; }
  JAXCONV_DEVICE int channel() const {
    return sharer_ < slabs_.sharers ? channel_at(unit_ * kChannels) : -1;
  }

  // The whole block must call it.
  template <class Tail, int kRows>
  JAXCONV_DEVICE void finish(const TailRunner<Tail, kChannels, kRows>& runner, int64_t sample,
                             int slot) const {
    if constexpr (Tail::kSums > 0) {
      if (sharer_ < slabs_.sharers) {
        runner.leave_totals(shared_memory<Pack<float, kChannels>>() + thread_index(),
                            slabs_.sharers * slabs_.units.value);
      }
      block_barrier();
      fill_slots<Tail>(params_, sample, shared_memory<float>(), slabs_.units.value * kChannels,
                       slabs_.sharers, slabs_.threads,
                       [&](int column) { return Slot{slot, channel_at(column)}; });
    }
  }

 private:
  JAXCONV_DEVICE int channel_at(int column) const {
    const int channel = first_channel_ + column;
    return channel < params_.channels ? channel : -1;
  }

  const TailParams& params_;
  const Slabs& slabs_;
  int first_channel_;
  int sharer_;
  int unit_;
};

}  // namespace jaxconv::cuda
