// Runs a Tail on one quad of channels, row after row. A row is a pixel of the result.
//
// Its sums take three steps, each in a fixed order: a thread adds its rows, a block adds its
// threads' totals into a slot of the workspace, and a second kernel adds the slots.
#pragma once

#include <ptx.cuh>

#include "cuda/algorithms/algorithms.h"
#include "cuda/kernels/curves.cuh"
#include "cuda/kernels/pack.cuh"

namespace jaxconv::cuda {

using Quad = Pack<float, kQuad>;

struct TailParams {
  explicit TailParams(const Job& job)
      : tail(job.tail),
        result(job.call.epilogue.result),
        partials(job.tail_partials()),
        exists(job.call.problem.has_tail),
        sums(job.call.problem.tail_sums),
        channels(static_cast<int>(job.call.problem.result_channels())),
        replicas(job.call.problem.replicas),
        replica_size(job.call.problem.result_size()) {}

  Tail tail;
  void* result;
  float* partials;  // [slot][replica][sum][channel]
  bool exists;
  int sums;
  int channels;
  int64_t replicas;
  int64_t replica_size;
};

JAXCONV_DEVICE Quad operator+(Quad a, const Quad& b) {
  JAXCONV_UNROLL
  for (int i = 0; i < kQuad; ++i) a.at[i] += b.at[i];
  return a;
}

// In 16 bits, its loads run a turn ahead if the kernel has registers for that.
template <class T, bool kHasRegisters = true>
class TailRunner {
 public:
  // With a negative channel, it may be given only rows that do not exist.
  JAXCONV_DEVICE TailRunner(const TailParams& params, int64_t replica, int channel)
      : params_(params), tail_(params.tail), first_(replica * params.replica_size + channel) {
    const auto fetch = [&](const TailVector& vector, float otherwise) -> Quad {
      if (!vector.data || channel < 0) return {otherwise, otherwise, otherwise, otherwise};
      const int64_t index = replica * vector.pitch + channel;
      if (sizeof(T) == 4 || vector.is_float32)
        return load_pack<kQuad>(static_cast<const float*>(vector.data) + index);
      return load_pack<kQuad>(static_cast<const T*>(vector.data) + index);
    };
    bias_ = narrowed<T>(fetch(tail_.bias, 0));
    centre_ = fetch(tail_.centre, 0);
    scale_ = fetch(tail_.scale, 1);
    shift_ = fetch(tail_.shift, -0.0F);
  }

  // Row i has the values sums(i), and is pixel line(i) unless that is negative. Both are called
  // once for each row, in order. `count` is even.
  template <class Line, class Sums>
  JAXCONV_DEVICE void run(int count, const Line& line, const Sums& sums) {
    Row rows[kRows] = {};
    JAXCONV_NO_UNROLL
    for (int i = -kAhead; i < count; i += kRows) {
      Row next[kRows] = {};
      JAXCONV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (i + kAhead < count) next[r] = fetch(line(i + kAhead + r));
      }
      if (i >= 0) {
        Quad values[kRows];
        JAXCONV_UNROLL
        for (int r = 0; r < kRows; ++r) values[r] = sums(i + r);
        finish(kAhead ? rows : next, values);
      }
      JAXCONV_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r] = next[r];
    }
  }

  JAXCONV_DEVICE Quad normalised(Quad v) const {
    JAXCONV_UNROLL
    for (int i = 0; i < kQuad; ++i)
      v.at[i] = (v.at[i] - centre_.at[i]) * scale_.at[i] + shift_.at[i];
    return v;
  }

  JAXCONV_DEVICE const Quad& total(int sum) const { return totals_[sum]; }

  // Sum s goes to scratch[s * pitch].
  JAXCONV_DEVICE void leave_totals(Quad* scratch, int pitch, bool adds = false) const {
    JAXCONV_UNROLL
    for (int s = 0; s < kMaxTailSums; ++s, scratch += pitch) {
      if (s < params_.sums) store(scratch, adds ? load<Quad>(scratch) + totals_[s] : totals_[s]);
    }
  }

 private:
  using Raw = Stored<T, kQuad>;
  static constexpr int kRows = 2;  // share the branches
  static constexpr int kAhead = kHasRegisters && sizeof(T) == 2 ? kRows : 0;

  struct Row {
    int line;
    Raw addend;
    Raw input;
    Raw gate;
  };

  JAXCONV_DEVICE int64_t index_of(const Row& row) const {
    return first_ + int64_t{row.line} * params_.channels;
  }

  JAXCONV_DEVICE Row fetch(int line) const {
    Row row{line, {}, {}, {}};
    const auto from = [&](const void* image, Raw& raw) {
      if (image && line >= 0) raw = load<Raw>(static_cast<const T*>(image) + index_of(row));
    };
    from(tail_.addend, row.addend);
    from(tail_.input, row.input);
    from(tail_.gate, row.gate);
    return row;
  }

  // Sets element i of row r to function(element, r, i).
  template <class Function>
  JAXCONV_DEVICE static void update(Quad (&values)[kRows], const Function& function) {
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JAXCONV_UNROLL
      for (int i = 0; i < kQuad; ++i) values[r].at[i] = function(values[r].at[i], r, i);
    }
  }

  JAXCONV_DEVICE static void round(Quad (&values)[kRows], bool wanted = true) {
    if (!wanted) return;
    JAXCONV_UNROLL
    for (Quad& each : values) each = widened<T, kQuad>(narrowed<T>(each));
  }

  JAXCONV_DEVICE void normalise(Quad (&values)[kRows]) const {
    JAXCONV_UNROLL
    for (Quad& each : values) each = normalised(each);
    round(values, tail_.rounds(Step::kAffine));
  }

  JAXCONV_DEVICE void write(void* image, const Row (&rows)[kRows], const Quad (&v)[kRows]) const {
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (rows[r].line >= 0) store_pack(static_cast<T*>(image) + index_of(rows[r]), v[r]);
    }
  }

  JAXCONV_DEVICE void finish(const Row (&rows)[kRows], Quad (&v)[kRows]) {
    const auto add = [&] {
      JAXCONV_UNROLL
      for (int r = 0; r < kRows; ++r) v[r] = v[r] + widened<T, kQuad>(rows[r].addend);
      round(v, tail_.rounds(Step::kAddend));
    };
    round(v);
    if (tail_.bias.data) {
      JAXCONV_UNROLL
      for (Quad& each : v) each = each + widened<T, kQuad>(bias_);
      round(v, tail_.rounds(Step::kBias));
    }
    if (tail_.keeps_before == Step::kAffine) write(tail_.kept, rows, v);
    if (tail_.is_affine() && !tail_.pulls_back) normalise(v);
    if (tail_.addend && !tail_.adds_late) add();
    if (tail_.keeps_before == Step::kCurve) write(tail_.kept, rows, v);
    if (tail_.curve != Curve::kNone) bend(rows, v);
    if (tail_.addend && tail_.adds_late) add();
    write(params_.result, rows, v);
    if (params_.sums > 0) add_to_totals(rows, v);
  }

  JAXCONV_DEVICE void bend(const Row (&rows)[kRows], Quad (&v)[kRows]) const {
    Quad z[kRows];
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r)
      z[r] = tail_.pulls_back ? widened<T, kQuad>(tail_.gate ? rows[r].gate : rows[r].input) : v[r];
    if (tail_.pulls_back && !tail_.gate) normalise(z);
    apply_curve(tail_, [&](const auto& curve) {
      update(v, [&](float value, int r, int i) { return curve(value, z[r].at[i]); });
    });
    round(v, tail_.rounds(Step::kCurve));
  }

  JAXCONV_DEVICE void add_to_totals(const Row (&rows)[kRows], const Quad (&values)[kRows]) {
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (rows[r].line < 0) continue;
      const Quad input = widened<T, kQuad>(rows[r].input);
      JAXCONV_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        const float v = values[r].at[i];
        totals_[0].at[i] += v;
        totals_[1].at[i] += v * (tail_.input ? input.at[i] - centre_.at[i] : v);
        totals_[2].at[i] += v * scale_.at[i];
      }
    }
  }

  const TailParams& params_;
  const Tail& tail_;
  int64_t first_;
  Raw bias_;
  Quad centre_;
  Quad scale_;
  Quad shift_;
  Quad totals_[kMaxTailSums] = {};
};

// Hands sums out of registers to a loop, which cannot index them.
template <class T, int kCount>
class QuadQueue {
 public:
  JAXCONV_DEVICE explicit QuadQueue(const Quad (&sums)[kCount]) {
    JAXCONV_UNROLL
    for (int i = 0; i < kCount; ++i) quads_[i] = narrowed<T>(sums[i]);
  }

  JAXCONV_DEVICE Quad pop() {
    const Stored<T, kQuad> front = quads_[0];
    JAXCONV_UNROLL
    for (int i = 1; i < kCount; ++i) quads_[i - 1] = quads_[i];
    return widened<T, kQuad>(front);
  }

 private:
  Stored<T, kQuad> quads_[kCount];
};

// Where the totals of a unit go: nowhere if the channel is negative.
struct Slot {
  int index;
  int channel;
};

// Adds up scratch[sum][sharer][unit]. The threads are numbered from 0 modulo their count.
template <class SlotOf>
JAXCONV_DEVICE void fill_slots(const TailParams& params, int64_t replica, const Quad* scratch,
                               int units, int sharers, int threads, const SlotOf& slot_of) {
  JAXCONV_NO_UNROLL
  for (int i = thread_index() % threads; i < params.sums * units; i += threads) {
    const int sum = (i >= units) + (i >= 2 * units);
    const int unit = i - sum * units;
    const Slot slot = slot_of(unit);
    if (slot.channel < 0) continue;
    Quad total{};
    JAXCONV_UNROLL_TWICE
    for (int sharer = 0; sharer < sharers; ++sharer)
      total = total + load<Quad>(scratch + (sum * sharers + sharer) * units + unit);
    const int64_t row = (slot.index * params.replicas + replica) * params.sums + sum;
    store(params.partials + row * params.channels + slot.channel, total);
  }
}

// A thread of a kernel whose blocks take a slab of channels each. See Slabs.
class SlabThread {
 public:
  // Takes the slab off `block`.
  JAXCONV_DEVICE SlabThread(const TailParams& params, const Slabs& slabs, int& block)
      : params_(params),
        slabs_(slabs),
        first_channel_(slabs.count.pop(block) * slabs.units.value * kQuad),
        sharer_(thread_index()),
        unit_(slabs.units.pop(sharer_)) {}

  JAXCONV_DEVICE int sharer() const { return sharer_; }
  JAXCONV_DEVICE int channel() const { return sharer_ < slabs_.sharers ? channel_of(unit_) : -1; }

  // The whole block must call it.
  template <class T>
  JAXCONV_DEVICE void finish(const TailRunner<T>& runner, int64_t replica, int slot) const {
    if (params_.sums == 0) return;
    Quad* const scratch = shared_memory<Quad>();
    if (sharer_ < slabs_.sharers)
      runner.leave_totals(scratch + thread_index(), slabs_.sharers * slabs_.units.value);
    block_barrier();
    fill_slots(params_, replica, scratch, slabs_.units.value, slabs_.sharers, kThreads,
               [&](int unit) { return Slot{slot, channel_of(unit)}; });
  }

 private:
  JAXCONV_DEVICE int channel_of(int unit) const {
    const int channel = first_channel_ + unit * kQuad;
    return channel < params_.channels ? channel : -1;
  }

  const TailParams& params_;
  const Slabs& slabs_;
  int first_channel_;
  int sharer_;
  int unit_;
};

}  // namespace jaxconv::cuda
