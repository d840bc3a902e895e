#include "cpu/algorithms/program/runner.h"

#include <algorithm>

// NOLINTBEGIN(bugprone-unchecked-optional-access): pixels come only where there is a program
namespace jaxconv::cpu {
namespace {

// Between two turns, the algorithm's own work takes the interpreter's memory out of L1.
constexpr int64_t kWaitingValues = 4096;
constexpr int64_t kLongRun = 256;

}  // namespace

Runner::Runner(const Ledger& ledger, const Share& share)
    : program_(ledger.program()), partials_(ledger.partials_of(share)) {
  if (!program_) return;
  interpreter_.emplace(*program_);
  for (const Instruction& each : program_->code) {
    if (each.op != Op::kLoad || each.immediate >= program_->operands) continue;
    const Array& array = program_->arrays[each.immediate];
    if (array.is_dense()) streamed_.push_back(&array);
  }
}

void Runner::start(int64_t piece, Range columns) {
  piece_ = piece;
  if (columns != columns_) sample_offsets_ = {};
  columns_ = columns;
}

void Runner::add_listed(int64_t first, std::span<const int64_t> pixels) {
  const int64_t count = std::ssize(pixels);
  const int64_t width = columns_.size();
  const bool is_one_run = pixels.back() - pixels.front() == (count - 1) * width &&
                          first + pixels.front() >= sample_offsets_.begin &&
                          first + pixels.back() < sample_offsets_.end;
  if (is_one_run) {
    add_and_prefetch(first + pixels.front(), count * width);
  } else {
    for (const int64_t pixel : pixels) add_and_prefetch(first + pixel, width);
  }
  if (waiting_values_ >= kWaitingValues) run_waiting(false);
}

void Runner::add(int64_t offset, int64_t count) {
  add_run(offset, count * columns_.size());
  run_waiting(false);
}

void Runner::add_row(int64_t offset, int64_t count) {
  add_and_prefetch(offset, count * columns_.size());
  if (waiting_values_ >= kWaitingValues) run_waiting(false);
}

void Runner::add_and_prefetch(int64_t offset, int64_t length) {
  add_run(offset, length);
  for (const Array* array : streamed_) {
    const int64_t bytes = bytes_of(array->type);
    const char* line = static_cast<const char*>(array->sample(sample_)) +
                       (offset - sample_offsets_.begin + columns_.begin) * bytes;
    for (const char* end = line + length * bytes; line < end; line += kLineBytes) {
      __builtin_prefetch(line, 0, 2);
    }
  }
}

void Runner::add_run(int64_t offset, int64_t length) {
  if (offset < sample_offsets_.begin || offset >= sample_offsets_.end) {
    finish();
    const int64_t size = program_->pixels * program_->channels;
    sample_ = offset / size;
    sample_offsets_ = {sample_ * size, (sample_ + 1) * size};
    interpreter_->enter(sample_, columns_);
  }
  offset += columns_.begin - sample_offsets_.begin;
  if (!waiting_.empty() && waiting_.back().offset + waiting_.back().length == offset) {
    waiting_.back().length += length;
  } else {
    waiting_.push_back({offset, length});
  }
  waiting_values_ += length;
}

// A strip ends with a long run, so that it can be read in place.
void Runner::run_waiting(bool all) {
  const int64_t full = interpreter_->strip_values();
  auto next = waiting_.begin();
  while (waiting_values_ >= (all ? 1 : full)) {
    strip_.clear();
    int64_t count = 0;
    while (count < full && next != waiting_.end()) {
      const int64_t length = std::min(next->length, full - count);
      strip_.push_back({next->offset, length});
      count += length;
      *next = {next->offset + length, next->length - length};
      if (next->length == 0) ++next;
      if (strip_.size() == 1 && length >= kLongRun && length % kStripUnit == 0) break;
    }
    waiting_values_ -= count;
    interpreter_->run(strip_, count);
    if (interpreter_->has_long_sums()) hand_in_sums();
  }
  waiting_.erase(waiting_.begin(), next);
}

void Runner::finish() {
  if (waiting_values_ > 0) run_waiting(true);
  if (interpreter_ && interpreter_->has_sums()) hand_in_sums();
}

void Runner::hand_in_sums() {
  partials_->entries.push_back({piece_, sample_, columns_, std::ssize(partials_->sums)});
  interpreter_->take_sums(partials_->sums);
}

}  // namespace jaxconv::cpu
// NOLINTEND(bugprone-unchecked-optional-access)
