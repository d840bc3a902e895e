// Runs a Tail on one quad of channels, row after row. A row is a pixel of the result.
//
// Its sums take three steps, each in a fixed order: a thread adds its rows, a block adds its
// threads' totals into a slot of the workspace, and a second kernel adds the slots.
#pragma once

#include <cmath>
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
        replica_size(job.call.problem.result_size()) {
    const bool is_affine = tail.centre.data || tail.scale.data || tail.shift.data;
    const bool is_flat = tail.curve == Curve::kRamp && tail.a == 0 && !tail.pulls_back &&
                         (sums == 0 || !tail.rounds(Step::kCurve));
    has_vectors = is_affine || tail.bias.data;
    normalises = is_affine && !tail.pulls_back;
    adds_early = tail.addend && !tail.adds_late;
    reads_images = tail.addend || tail.input || tail.gate;
    is_light = !reads_images && !tail.kept && sums < 3 && (tail.curve == Curve::kNone || is_flat);
    ceiling = std::isnan(tail.b) ? INFINITY : tail.b;
  }

  Tail tail;
  void* result;
  float* partials;  // [slot][replica][sum][channel]
  bool exists;
  int sums;
  int channels;
  int64_t replicas;
  int64_t replica_size;

  bool has_vectors;
  bool normalises;  // v itself
  bool adds_early;
  bool reads_images;
  bool is_light;  // at most a bias, the affine step, ReLU or ReLU6, and the sums of v and v * v
  float ceiling;
};

JAXCONV_DEVICE Quad operator+(Quad a, const Quad& b) {
  JAXCONV_UNROLL
  for (int i = 0; i < kQuad; ++i) a.at[i] += b.at[i];
  return a;
}

// It keeps more rows in flight if the kernel has registers for that.
template <class T, bool kHasRegisters = true>
class TailRunner {
 public:
  // With a negative channel, it may be given only rows that do not exist.
  JAXCONV_DEVICE TailRunner(const TailParams& params, int64_t replica, int channel)
      : params_(params),
        tail_(params.tail),
        first_(replica * params.replica_size + greater(channel, 0)) {
    if (!params.has_vectors || channel < 0) return;
    const auto fetch = [&](const TailVector& vector, Quad& to) {
      if (!vector.data) return;
      const int64_t index = replica * vector.pitch + channel;
      to = sizeof(T) == 4 || vector.is_float32
               ? load_pack<kQuad>(static_cast<const float*>(vector.data) + index)
               : load_pack<kQuad>(static_cast<const T*>(vector.data) + index);
    };
    if (const TailVector& bias = tail_.bias; bias.data)
      bias_ = load<Raw>(static_cast<const T*>(bias.data) + replica * bias.pitch + channel);
    fetch(tail_.centre, centre_);
    fetch(tail_.scale, scale_);
    fetch(tail_.shift, shift_);
  }

  // Row i has the rounded values sums(i), and is pixel line(i) unless that is negative. Both are
  // called once for each row, in order. `count` is a multiple of 4.
  template <class Line, class Sums>
  JAXCONV_DEVICE void run(int count, const Line& line, const Sums& sums) {
    if constexpr (sizeof(T) == 2) {
      if (params_.is_light) return run_light(count, line, sums);
    }
    run_any(count, line, sums);
  }

  template <class Line, class Sums>
  JAXCONV_DEVICE void run_any(int count, const Line& line, const Sums& sums) {
    constexpr int kAhead = kIsRoomy ? kRows : 0;
    Rows next{};
    JAXCONV_NO_UNROLL
    for (int i = -kAhead; i < count; i += kRows) {
      const Rows earlier = next;
      if (!kAhead) next = {};  // or its registers would never be free
      if (i + kAhead < count) {
        each(next.lines, [&](int& own, int r) { own = line(i + kAhead + r); });
        fetch(next);
      }
      if (i < 0) continue;
      Quad v[kRows];
      each(v, [&](Quad& own, int r) { own = wide(sums(i + r)); });
      finish(kAhead ? earlier : next, v);
    }
  }

  JAXCONV_DEVICE Quad normalised(Quad v) const {
    each(v.at,
         [&](float& own, int i) { own = (own - centre_.at[i]) * scale_.at[i] + shift_.at[i]; });
    return v;
  }

  JAXCONV_DEVICE const Quad& total(int sum) const { return totals_[sum]; }

  // Sum s goes to scratch[s * pitch].
  JAXCONV_DEVICE void leave_totals(Quad* scratch, int pitch, bool adds = false) const {
    each(totals_, [&](const Quad& total, int s) {
      Quad* const own = scratch + s * pitch;
      if (s < params_.sums) store(own, adds ? load<Quad>(own) + total : total);
    });
  }

 private:
  using Raw = Stored<T, kQuad>;
  static constexpr bool kIsRoomy = kHasRegisters && sizeof(T) == 2;
  static constexpr int kRows = kHasRegisters || sizeof(T) == 2 ? 2 : 1;  // share the branches

  struct Rows {
    int lines[kRows];
    Raw addend[kRows];
    Raw input[kRows];
    Raw gate[kRows];
  };

  template <class Item, int kCount, class Visit>
  JAXCONV_DEVICE static void each(Item (&items)[kCount], const Visit& visit) {
    JAXCONV_UNROLL
    for (int i = 0; i < kCount; ++i) visit(items[i], i);
  }

  JAXCONV_DEVICE static Quad wide(const Raw& raw) { return widened<T, kQuad>(raw); }

  template <int kCount>
  JAXCONV_DEVICE static void round(Quad (&v)[kCount], bool wanted = true) {
    if (wanted) each(v, [](Quad& own, int) { own = wide(narrowed<T>(own)); });
  }

  JAXCONV_DEVICE int64_t index_of(int line) const {
    return first_ + int64_t{line} * params_.channels;
  }

  template <int kCount>
  JAXCONV_DEVICE void write(void* image, const int (&lines)[kCount],
                            const Quad (&v)[kCount]) const {
    each(lines, [&](int line, int r) {
      store_if(line >= 0, static_cast<T*>(image) + index_of(line), narrowed<T>(v[r]));
    });
  }

  template <int kCount>
  JAXCONV_DEVICE void add_bias(Quad (&v)[kCount]) const {
    if (!tail_.bias.data) return;
    each(v, [&](Quad& own, int) { own = own + wide(bias_); });
    round(v, tail_.rounds(Step::kBias));
  }

  template <int kCount>
  JAXCONV_DEVICE void normalise(Quad (&v)[kCount]) const {
    each(v, [&](Quad& own, int) { own = normalised(own); });
    round(v, tail_.rounds(Step::kAffine));
  }

  // A light tail in 16 bits moves so few bytes that every instruction shows.
  template <class Line, class Sums>
  JAXCONV_DEVICE void run_light(int count, const Line& line, const Sums& sums) {
    constexpr int kLightRows = kIsRoomy ? 4 : 2;
    JAXCONV_NO_UNROLL
    for (int i = 0; i < count; i += kLightRows) {
      int lines[kLightRows];
      Quad v[kLightRows];
      each(lines, [&](int& own, int r) { own = line(i + r); });
      each(v, [&](Quad& own, int r) { own = wide(sums(i + r)); });
      add_bias(v);
      if (params_.normalises) normalise(v);
      if (tail_.curve != Curve::kNone) {
        each(v, [&](Quad& row, int) {
          each(row.at, [&](float& z, int) { z = clamped(z, 0, params_.ceiling); });
        });
      }
      write(params_.result, lines, v);
      if (params_.sums == 0) continue;
      each(v, [&](const Quad& row, int r) {
        if (lines[r] < 0) return;
        totals_[0] = totals_[0] + row;
        each(row.at, [&](float own, int k) { totals_[1].at[k] += own * own; });
      });
    }
  }

  // A row that does not exist reads the first one.
  JAXCONV_DEVICE void fetch(Rows& rows) const {
    const auto from = [&](const void* image, Raw(&raws)[kRows]) {
      if (!image) return;
      each(raws, [&](Raw& raw, int r) {
        raw = load<Raw>(static_cast<const T*>(image) + index_of(greater(rows.lines[r], 0)));
      });
    };
    from(tail_.addend, rows.addend);
    from(tail_.input, rows.input);
    from(tail_.gate, rows.gate);
  }

  JAXCONV_DEVICE void finish(const Rows& rows, Quad (&v)[kRows]) {
    const auto add = [&] {
      each(v, [&](Quad& own, int r) { own = own + wide(rows.addend[r]); });
      round(v, tail_.rounds(Step::kAddend));
    };
    add_bias(v);
    if (tail_.keeps_before == Step::kAffine) write(tail_.kept, rows.lines, v);
    if (params_.normalises) normalise(v);
    if (params_.adds_early) add();
    if (tail_.keeps_before == Step::kCurve) write(tail_.kept, rows.lines, v);
    if (tail_.curve != Curve::kNone) bend(rows, v);
    if (tail_.adds_late) add();
    write(params_.result, rows.lines, v);
    if (params_.sums > 0) add_to_totals(rows, v);
  }

  JAXCONV_DEVICE void bend(const Rows& rows, Quad (&v)[kRows]) const {
    Quad z[kRows];
    if (!tail_.pulls_back) {
      each(z, [&](Quad& own, int r) { own = v[r]; });
    } else if (tail_.gate) {
      each(z, [&](Quad& own, int r) { own = wide(rows.gate[r]); });
    } else {
      each(z, [&](Quad& own, int r) { own = wide(rows.input[r]); });
      normalise(z);
    }
    apply_curve(tail_, [&](const auto& curve) {
      each(v, [&](Quad& row, int r) {
        each(row.at, [&](float& own, int i) { own = curve(own, z[r].at[i]); });
      });
    });
    round(v, tail_.rounds(Step::kCurve));
  }

  JAXCONV_DEVICE void add_to_totals(const Rows& rows, const Quad (&v)[kRows]) {
    each(v, [&](const Quad& row, int r) {
      if (rows.lines[r] < 0) return;
      const Quad input = wide(rows.input[r]);
      each(row.at, [&](float own, int i) {
        totals_[0].at[i] += own;
        totals_[1].at[i] += own * (tail_.input ? input.at[i] - centre_.at[i] : own);
        totals_[2].at[i] += own * scale_.at[i];
      });
    });
  }

  const TailParams& params_;
  const Tail& tail_;
  int64_t first_;
  Raw bias_{};
  Quad centre_{};
  Quad scale_{1, 1, 1, 1};
  Quad shift_{-0.0F, -0.0F, -0.0F, -0.0F};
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

  JAXCONV_DEVICE Stored<T, kQuad> pop() {
    const Stored<T, kQuad> front = quads_[0];
    JAXCONV_UNROLL
    for (int i = 1; i < kCount; ++i) quads_[i - 1] = quads_[i];
    return front;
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
