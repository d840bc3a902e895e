// The core that the planners assume. Estimates are in its cycles, summed over all threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "cpu/kernels/kernels.h"
#include "cpu/support/correlation.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

inline constexpr double kBytesPerCycle = 32;  // that one thread moves
inline constexpr double kCyclesWorthAThread = 20000;

struct Hardware {
  int vector_bytes;
  int registers;
  int threads;
  int64_t l2_bytes;  // per core
  bool has_pairs;    // bfloat16 dot products
  bool has_quads;    // int8 dot products
  int pair_cost;     // FMAs that take as long as a bfloat16 dot product: 3 on Intel, but 1 on AMD
  int fma_cost;      // 2 where a vector runs in halves, as AVX-512's do on a Zen 4
  bool has_amx;
  int half_registers;  // of the kernels for vectors of half the width, or 0 if there are none
  bool splits_bytes;   // its int8 dot products are two of 16 bits, as in AVX2
  double grain = 1;    // scales the number of items that plans aim for

  // Many threads make pieces small and their number telling, so planners then try more cuts.
  bool has_many_threads() const { return threads > 4; }

  // The busiest thread's share of equal items, over the mean.
  double stretch(int64_t items) const {
    const int64_t turns =
        has_many_threads() ? round_up(items, threads) : std::max<int64_t>(items, threads);
    return static_cast<double>(turns) / static_cast<double>(items);
  }

  // Likewise for items of these sizes, as `share_out` hands them out. A thread may also be late or
  // slow, so large items count against it even if they are even.
  double stretch(std::span<const double> sizes) const;

  // Beside a busy hyperthread, a tile slows far more if it has over one load for two FMAs. This
  // factor on its cycles favours a wider one, where the registers leave that choice.
  double narrowness(int64_t vectors) const { return registers >= 32 && vectors <= 2 ? 1.08 : 1; }

  // What all threads together wait for memory, beyond what one would. Each adds its caches, but
  // not its own path to memory. This is an assumption: no machine that large has been measured.
  double crowding_cycles(double bytes) const {
    constexpr double kThreadsThatFillTheBus = 16;
    const double uncached = bytes - static_cast<double>(threads * l2_bytes);
    return std::max(uncached, 0.0) * std::max(threads / kThreadsThatFillTheBus - 1, 0.0) /
           kBytesPerCycle;
  }

  // For that many items on each thread.
  int64_t wanted_items(int64_t each) const {
    return threads == 1 ? 1
                        : std::max<int64_t>(
                              1, static_cast<int64_t>(grain * static_cast<double>(each * threads)));
  }
  int64_t lanes(DType type) const { return vector_bytes / bytes_of(accumulator_of(type)); }
  int64_t l2_elements(DType type) const { return l2_bytes / bytes_of(accumulator_of(type)); }

  Hardware with_half_vectors() const {
    Hardware half = *this;
    if (half_registers == 0) return half;
    half.vector_bytes /= 2;
    half.registers = half_registers;
    half.splits_bytes = true;
    return half;
  }

  // Without the threads that would take longer to wake than to do their share.
  Hardware worth_using(double cycles) const {
    Hardware used = *this;
    used.threads = static_cast<int>(std::clamp<double>(cycles / kCyclesWorthAThread, 1, threads));
    return used;
  }
};

// What a plan does, in the cycles of an ideal core. A real one takes a multiple of each term, which
// tools/fit_costs.py measures for each kernel and pass.
struct Work {
  double products = 0;     // the register tiles' loops
  double images = 0;       // copying or transforming pixels, on the way in and out
  double filter = 0;       // packing or transforming it, or adding up its gradient
  double bookkeeping = 0;  // setting up, filling tables and calling tiles
  double memory = 0;       // moving the three arrays once

  double cycles(const Work& rates = {1, 1, 1, 1, 1}) const {
    return products * rates.products + images * rates.images + filter * rates.filter +
           bookkeeping * rates.bookkeeping + memory * rates.memory;
  }
};

// `kernel` is a candidate's variant, or its algorithm if it has none.
Work fitted_rates(const Hardware& hardware, std::string_view kernel, Pass pass);

inline constexpr int64_t kItemsPerThread = 8;  // the last item's wait is then a small part of all
// Adding n equal float32 terms one by one can be off by n * 2e-8, and we promise 1e-5 in all.
inline constexpr int64_t kMaxSerialTerms = 384;
inline constexpr int64_t kMaxPiecewiseTerms = 64 * kMaxSerialTerms;  // in sums of that many each

// The tiles of one call of a kernel keep this much in L1.
inline constexpr int64_t kStackBytes = 16 << 10;

inline constexpr double kTileCallCycles = 25;
inline constexpr double kSetupCycles = 3000;

inline double real(int64_t value) { return static_cast<double>(value); }

inline double image_bytes(const Problem& problem) {
  return (real(problem.x_size()) + real(problem.y_size())) * real(bytes_of(problem.type));
}

// Whether a pass's images come from far, even if the pass before has just written them.
inline bool outgrows_the_caches(const Problem& problem) { return image_bytes(problem) > 8 << 20; }

// A core need not fetch lines that it fills in order, each with one store. A prefetch would only
// add to its traffic.
inline bool prefetches_results(const Correlation& correlation, int64_t stored_bytes) {
  return stored_bytes < kLineBytes || correlation.phases > 1;
}

// One iteration of a tile's loop. The core starts two vector loads and two FMAs a cycle, and an FMA
// takes four.
inline double step_cycles(Lanes lanes, double rows, double vectors) {
  constexpr double kPorts = 2;
  constexpr double kLatency = 4;
  const double loads = vectors + (lanes == Lanes::kGroups ? rows * vectors : rows);
  // Loads do not hide entirely, least of all those of b, which come from L2.
  return std::max({rows * vectors / kPorts, loads / kPorts, kLatency}) + loads / 32 + vectors / 8;
}

// Likewise on AMX, where 16 steps take 16 cycles for each product, and 8 for each load.
inline double amx_step_cycles(double vectors) {
  return std::max(kAmxStrips * vectors, (kAmxStrips + vectors) / 2) + vectors / 4;
}

}  // namespace jaxconv::cpu
