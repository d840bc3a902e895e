#include "cpu/algorithms/program/interpreter.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/algorithms/program/ledger.h"
#include "cpu/support/counters.h"
#include "cpu/support/isa.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kStripValues = 1024;  // several strips then fit L1
constexpr int64_t kFewStrips = 4;       // which fit it at twice that length
constexpr int64_t kLeastTable = 128;    // or a sum would wait for the one before

}  // namespace

Interpreter::Interpreter(const Program& program)
    : program_(program),
      kernels_(*current_isa().program),
      loops_(loops_of(program)),
      last_uses_(program.last_uses<List<int64_t>>()),
      values_(program.code.size()) {
  place_values();
  find_direct_stores();
  first_step_ = std::ssize(values_);
  for (int64_t i = first_step_ - 1; i >= 0; --i) {
    values_[i].next_step = first_step_;
    if (!values_[i].repeats || program.code[i].op > Op::kLoad) first_step_ = i;
  }
}

// Constants, sums and what is the same for all pixels keep their places. Others take turns.
void Interpreter::place_values() {
  List<int64_t> vacant;
  for (int64_t i = 0; i < std::ssize(values_); ++i) {
    const Instruction& each = program_.code[i];
    Value& value = values_[i];
    for (const int64_t operand : each.used()) {
      const Value& used = values_[operand];
      const bool ends = last_uses_[operand] == i && !used.repeats;
      if (ends && std::ranges::count(vacant, used.place) == 0) vacant.push_back(used.place);
    }
    if (each.op == Op::kStore || each.op == Op::kSumChannels) continue;
    sums_pixels_ |= reduces_pixels(each.op);
    value.repeats = program_.repeats(each);
    if (value.repeats || vacant.empty()) {
      value.place = value.repeats ? tables_++ : strips_++;
    } else {
      value.place = vacant.back();
      vacant.pop_back();
    }
  }
}

void Interpreter::find_direct_stores() {
  for (int64_t i = 0; i < std::ssize(values_); ++i) {
    const Instruction& each = program_.code[i];
    const bool is_plain = each.op == Op::kStore && array_of(each).type == Element::kFloat32;
    if (is_plain && program_.may_store_early(each, last_uses_)) values_[each.operands[0]].store = i;
  }
}

// A table is whole pixels and whole units, or else as long as a strip.
void Interpreter::resize(int64_t width) {
  const int64_t period = round_up(kLeastTable, std::lcm(width, kStripUnit));
  const bool is_periodic = period <= 2 * kStripValues;
  const int64_t step = is_periodic ? period : width;
  const int64_t most = strips_ <= kFewStrips ? 2 * kStripValues : kStripValues;
  strip_values_ = std::max<int64_t>(most / step, 1) * step;
  table_values_ = is_periodic ? period : strip_values_;
  by_pixel_.resize(strip_values_ / width);

  // The extra values take what kernels write beyond a run, and keep strips off each other's sets.
  const int64_t strip_period = round_up(strip_values_, kStripUnit);
  const int64_t table_period = round_up(table_values_, kStripUnit);
  const int64_t strip_pitch = strip_period + kLineBytes / sizeof(float);
  const int64_t size = strips_ * strip_pitch + tables_ * table_period;
  memory_ = AlignedArray<float>(size);
  std::fill_n(memory_.data(), size, 0.0F);
  for (int64_t i = 0; i < std::ssize(values_); ++i) {
    const Instruction& each = program_.code[i];
    Value& value = values_[i];
    if (value.place < 0) continue;
    value.own = memory_.data() + (value.repeats ? strips_ * strip_pitch + value.place * table_period
                                                : value.place * strip_pitch);
    value.strip = {value.own, value.repeats ? table_period : strip_period};
    if (reduces_pixels(each.op)) std::fill_n(value.own, table_period, Reduction{each.op}.start());
    if (each.op != Op::kConstant) continue;
    value.strip.period = 0;
    std::fill_n(value.own, kStripUnit, std::bit_cast<float>(static_cast<uint32_t>(each.immediate)));
  }
}

void Interpreter::enter(int64_t sample, Range columns) {
  const int64_t width = columns.size();
  const bool has_tables = columns == columns_;
  if (width != columns_.size()) resize(width);
  sample_ = sample;
  columns_ = columns;
  for (int64_t i = 0; i < std::ssize(values_); ++i) {
    if (program_.code[i].op != Op::kLoad || !values_[i].repeats) continue;
    const Array& array = array_of(program_.code[i]);
    if (has_tables && array.sample_pitch == 0) continue;
    const auto* from = static_cast<const float*>(array.sample(sample));
    if (array.channel_pitch == 0) std::fill_n(values_[i].own, table_values_, *from);
    for (int64_t at = 0; at < table_values_ && array.channel_pitch != 0; at += width) {
      std::copy_n(from + columns.begin, width, values_[i].own + at);
    }
  }
}

void Interpreter::run(std::span<const Run> runs, int64_t count) {
  const bool in_place = runs.size() == 1 && count % kStripUnit == 0;
  const Loops* const loops = !loops_ ? nullptr : in_place ? &loops_->in_place : &loops_->on_copies;
  std::span<const Loop> left;
  if (loops) left = loops->in_order;
  for (int64_t i = first_step_; i < std::ssize(values_); i = values_[i].next_step) {
    const Instruction& each = program_.code[i];
    Value& value = values_[i];
    if (!left.empty() && left.front().instructions.begin == i) {
      const Loop& loop = left.front();
      left = left.subspan(1);
      if ((count & (loop.unit - 1)) == 0) {
        run_loop(loop, in_place ? runs.data() : nullptr, count);
        i = loop.instructions.end - 1;
        continue;
      }
    }
    const auto operand = [&](int n) { return values_[each.operands[n]].strip; };
    if (loops && loops->moves[i]) {
      if (each.op == Op::kLoad) value.strip.values = start_of(each, runs.front());
    } else if (each.op == Op::kLoad) {
      value.strip.values = load(array_of(each), value, runs, in_place);
    } else if (each.op == Op::kStore) {
      store(array_of(each), operand(0), runs, count);
    } else if (each.op == Op::kSumChannels) {
      sum_channels(array_of(each), {{operand(0), operand(1)}, {}, 0}, runs, count);
    } else {
      aim(value, in_place ? runs.data() : nullptr);
      kernels_.compute[static_cast<int>(each.op)](
          {{operand(0), operand(1), operand(2), operand(3)}, value.strip, each.immediate}, count);
    }
  }
  if (sums_pixels_) summed_terms_ += ceil_div(count, table_values_);
}

void Interpreter::run_loop(const Loop& loop, const Run* run, int64_t count) {
  if (pointers_.empty()) count_one(assembled_runs);
  pointers_.resize(loop.values.size());
  std::ranges::transform(loop.values, pointers_.begin(), [&](int64_t n) {
    if (n >= loop.instructions.end) return start_of(program_.code[n], *run);
    return n < loop.instructions.begin ? values_[n].strip.values : aim(values_[n], run);
  });
  loop.run(pointers_.data(), count, round_up(table_values_, kStripUnit));
}

// In the array of a load or a store, whatever its type.
float* Interpreter::start_of(const Instruction& each, const Run& run) const {
  const Array& array = array_of(each);
  void* const start = static_cast<char*>(array.sample(sample_)) + run.offset * bytes_of(array.type);
  return static_cast<float*>(start);
}

// Where a result goes. `run` is the strip's, if arrays may be written in place.
float* Interpreter::aim(Value& value, const Run* run) {
  const bool is_direct = run && value.store >= 0;
  return value.strip.values = is_direct ? start_of(program_.code[value.store], *run) : value.own;
}

float* Interpreter::load(const Array& array, const Value& value, std::span<const Run> runs,
                         bool in_place) {
  void* const sample = array.sample(sample_);
  if (array.channel_pitch == 0) {
    float* next = by_pixel_.data();
    for (const Run& run : runs) {
      const float* first = static_cast<const float*>(sample) + run.offset / program_.channels;
      next = std::copy_n(first, run.length / columns_.size(), next);
    }
    kernels_.spread(by_pixel_.data(), next - by_pixel_.data(), columns_.size(), value.own);
    return value.own;
  }
  if (in_place && array.type == Element::kFloat32) {
    return static_cast<float*>(sample) + runs.front().offset;
  }
  kernels_.gather[static_cast<int>(array.type)](sample, runs.data(), std::ssize(runs), value.own);
  return value.own;
}

void Interpreter::store(const Array& array, const Strip& strip, std::span<const Run> runs,
                        int64_t count) {
  void* const sample = array.sample(sample_);
  const float* values = strip.values;
  if (array.type == Element::kFloat32 &&
      values == static_cast<float*>(sample) + runs.front().offset) {
    return;
  }
  if (strip.period < count) {
    for (int64_t i = 0; i < count; ++i)
      memory_.data()[i] = values[i % std::max<int64_t>(strip.period, 1)];
    values = memory_.data();
  }
  kernels_.scatter[static_cast<int>(array.type)](sample, runs.data(), std::ssize(runs), values);
}

void Interpreter::sum_channels(const Array& array, const Step& step, std::span<const Run> runs,
                               int64_t count) {
  const int64_t width = program_.channels;
  kernels_.sum_rows(step, count / width, width, by_pixel_.data());
  const float* next = by_pixel_.data();
  auto* const sums = static_cast<float*>(array.sample(sample_));
  for (const Run& run : runs) {
    std::copy_n(next, run.length / width, sums + run.offset / width);
    next += run.length / width;
  }
}

// Folds the pixels of each table in halves.
void Interpreter::take_sums(std::vector<float>& sums) {
  const int64_t width = columns_.size();
  for (int64_t i = 0; i < std::ssize(values_); ++i) {
    if (!reduces_pixels(program_.code[i].op)) continue;
    const Reduction reduction{program_.code[i].op};
    float* table = values_[i].own;
    for (int64_t rows = table_values_ / width; rows > 1; rows -= rows / 2) {
      const float* last = table + (rows - rows / 2) * width;
      std::transform(table, table + rows / 2 * width, last, table, reduction);
    }
    sums.insert(sums.end(), table, table + width);
    std::fill_n(table, table_values_, reduction.start());
  }
  summed_terms_ = 0;
}

}  // namespace jaxconv::cpu
