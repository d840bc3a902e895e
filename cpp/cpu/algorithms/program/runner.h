// Runs a program on pixels as they come. For one thread.
//
// An algorithm cuts its result into numbered pieces, and one thread writes some columns of a piece.
// Those pixels wait until there are a few thousand values, while the operands' are prefetched.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "cpu/algorithms/program/interpreter.h"
#include "cpu/algorithms/program/ledger.h"

namespace jaxconv::cpu {

class Runner {
 public:
  Runner(const Ledger& ledger, const Share& share);

  // A program that sums over the channels needs all of them.
  void start(int64_t piece, Range columns);

  // These pixels are ready, in rising order. Their offsets in the result are from `first`, to
  // column 0.
  void add(int64_t first, std::span<const int64_t> pixels) {
    if (program_) add_listed(first, pixels);
  }

  // Likewise for neighbours within one sample, with all their columns.
  void add_row(int64_t offset, int64_t count);

  // Those need not wait if they are many.
  void add(int64_t offset, int64_t count);

  // The operands that are as large as the result, for a caller that will prefetch them itself.
  List<const Array*> hand_over_prefetching() {
    std::erase_if(streamed_, [](const Array* each) { return each->sample_pitch == 0; });
    return std::exchange(streamed_, {});
  }

  // It must follow the last pixel of a piece.
  void finish();

 private:
  void add_listed(int64_t first, std::span<const int64_t> pixels);
  void add_and_prefetch(int64_t offset, int64_t length);
  void add_run(int64_t offset, int64_t length);
  void run_waiting(bool all);
  void hand_in_sums();

  const Program* program_;
  std::optional<Interpreter> interpreter_;
  List<const Array*> streamed_;  // the operands that come from memory

  int64_t piece_ = 0;
  Range columns_;
  int64_t sample_ = 0;
  Range sample_offsets_;
  List<Run> waiting_;  // from the start of the sample
  int64_t waiting_values_ = 0;
  List<Run> strip_;
  Partials* partials_;
};

}  // namespace jaxconv::cpu
