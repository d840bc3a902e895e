// Runs a program on one strip after another. For one thread.
//
// A strip is some columns of a few pixels, back to back. Each instruction, or each loop of them,
// takes one pass over it in L1, and reads or writes an array in place where the strip is one run of
// float32.
#pragma once

#include <span>
#include <vector>

#include "core/program.h"
#include "cpu/algorithms/program/loops.h"
#include "cpu/kernels/program.h"
#include "cpu/support/ranges.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {

class Interpreter {
 public:
  explicit Interpreter(const Program& program);

  // The sums must have been taken.
  void enter(int64_t sample, Range columns);

  // The most that a strip may hold, in whole pixels.
  int64_t strip_values() const { return strip_values_; }

  // The offsets are from the start of the sample.
  void run(std::span<const Run> runs, int64_t count);

  bool has_sums() const { return summed_terms_ > 0; }
  bool has_long_sums() const { return summed_terms_ >= kMaxTerms; }

  // Appends the columns of each reduction over pixels in turn, and starts anew.
  void take_sums(std::vector<float>& sums);

 private:
  static constexpr int64_t kMaxTerms = 256;  // keeps float32 sums accurate

  // What is known of an instruction's value.
  struct Value {
    bool repeats = false;   // it is a table of `table_values_`, or a constant
    int64_t place = -1;     // among the tables, or else among the strips
    int64_t store = -1;     // the instruction to whose array it may go at once
    int64_t next_step = 0;  // the next instruction that is not a constant or a table
    float* own = nullptr;
    Strip strip{};
  };

  void place_values();
  void find_direct_stores();
  void resize(int64_t width);
  void run_loop(const Loop& loop, const Run* run, int64_t count);
  float* start_of(const Instruction& each, const Run& run) const;
  float* aim(Value& value, const Run* run);
  float* load(const Array& array, const Value& value, std::span<const Run> runs, bool in_place);
  void store(const Array& array, const Strip& strip, std::span<const Run> runs, int64_t count);
  void sum_channels(const Array& array, const Step& step, std::span<const Run> runs, int64_t count);
  const Array& array_of(const Instruction& each) const { return program_.arrays[each.immediate]; }

  const Program& program_;
  const ProgramKernels& kernels_;
  const CompiledLoops* loops_;
  List<int64_t> last_uses_;
  List<Value> values_;
  List<float*> pointers_;  // for a loop
  int64_t first_step_ = 0;
  int64_t tables_ = 0;
  int64_t strips_ = 1;  // the first is for a table that is stored
  bool sums_pixels_ = false;

  AlignedArray<float> memory_;
  int64_t table_values_ = 0;
  int64_t strip_values_ = 0;
  List<float> by_pixel_;
  int64_t sample_ = 0;
  Range columns_;
  int64_t summed_terms_ = 0;
};

}  // namespace jaxconv::cpu
