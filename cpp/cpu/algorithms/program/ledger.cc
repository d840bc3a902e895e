#include "cpu/algorithms/program/ledger.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace jaxconv::cpu {
namespace {

struct Receipt : Partials::Entry {
  const float* sums;
};

// Writes each reduction of one sample, for those columns.
void join(const Program& program, std::span<const Receipt> receipts, int64_t sample, Range own) {
  List<double> totals(own.size());
  int64_t turn = 0;
  for (const Instruction& instruction : program.code) {
    if (!reduces_pixels(instruction.op)) continue;
    const Reduction reduction{instruction.op};
    std::ranges::fill(totals, reduction.start());
    for (const Receipt& each : std::ranges::equal_range(receipts, sample, {}, &Receipt::sample)) {
      const float* const parts = each.sums + turn * each.columns.size();
      const int64_t end = std::min(own.end, each.columns.end);
      for (int64_t c = std::max(own.begin, each.columns.begin); c < end; ++c) {
        double& total = totals[c - own.begin];
        total = reduction(total, double{parts[c - each.columns.begin]});
      }
    }
    const Array& array = program.arrays[instruction.immediate];
    std::ranges::copy(totals, static_cast<float*>(array.sample(sample)) + own.begin);
    ++turn;
  }
}

}  // namespace

Ledger::Ledger(const Program* program, const Pool& pool) : program_(program), pool_(pool) {
  if (!program || std::ranges::none_of(program->code, reduces_pixels, &Instruction::op)) return;
  thread_local std::vector<Partials> kept;
  if (std::ssize(kept) < pool.threads) kept.resize(pool.threads);
  partials_ = std::span(kept).first(pool.threads);
  for (Partials& each : partials_) {
    each.entries.clear();
    each.sums.clear();
  }
}

void Ledger::close() const {
  if (partials_.empty()) return;
  List<Receipt> receipts;
  int64_t values = 0;
  for (const Partials& own : partials_) {
    for (const auto& entry : own.entries) receipts.push_back({entry, &own.sums[entry.first]});
    values += std::ssize(own.sums);
  }
  if (receipts.empty()) return;
  // One thread has all of a piece's entries for some columns, and in order.
  std::ranges::sort(receipts, {}, [](const Receipt& each) {
    return std::tuple(each.sample, each.piece, each.columns.begin, each.first);
  });

  const Pool used = pool_.for_copying(values);
  const int64_t channels = program_->channels;
  const int64_t most = ceil_div(channels, ceil_div(used.threads, program_->samples));
  const int64_t width = even_piece(channels, most, kLineBytes / sizeof(float));
  const int64_t blocks = ceil_div(channels, width);
  parallel_for(used, program_->samples * blocks, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item)
      join(*program_, receipts, item / blocks, nth_piece(item % blocks, width, channels));
  });
}

}  // namespace jaxconv::cpu
