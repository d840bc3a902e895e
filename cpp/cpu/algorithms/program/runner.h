// Runs a program on pixels as they come. For one thread.
//
// An algorithm cuts its result into numbered pieces, and one thread writes some columns of a piece.
// Those pixels wait until there are a few thousand values, while the operands' are prefetched.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cpu/algorithms/program/interpreter.h"
#include "cpu/algorithms/program/ledger.h"

namespace jaxconv::cpu {

class Runner {
 public:
  explicit Runner(Ledger& ledger);
  ~Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  // A program that sums over the channels needs all of them.
  void start(int64_t piece, Range columns);

  // These pixels are ready, in rising order. Their offsets in the result are from `first`, to
  // column 0.
  void add(int64_t first, std::span<const int64_t> pixels) {
    if (program_) add_listed(first, pixels);
  }

  // Likewise for neighbours within one sample, with all their columns, which need not wait.
  void add(int64_t offset, int64_t count);

  // It must follow the last pixel of a piece.
  void finish();

 private:
  void add_listed(int64_t first, std::span<const int64_t> pixels);
  void add_run(int64_t offset, int64_t length);
  void run_waiting(bool all);
  void hand_in_sums();

  Ledger& ledger_;
  const Program* program_;
  std::unique_ptr<Interpreter> interpreter_;
  std::vector<const Array*> streamed_;  // the operands that come from memory

  int64_t piece_ = 0;
  Range columns_;
  int64_t sample_ = 0;
  Range sample_offsets_;
  std::vector<Run> waiting_;  // from the start of the sample
  int64_t waiting_values_ = 0;
  std::vector<Run> strip_;
  Partials partials_;
};

}  // namespace jaxconv::cpu
