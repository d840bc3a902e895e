#include "cpu/algorithms/program/ledger.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace jaxconv::cpu {

void Ledger::hand_in(Partials partials) {
  if (partials.entries.empty()) return;
  const std::scoped_lock lock(mutex_);
  partials_.push_back(std::move(partials));
}

void Ledger::close() const {
  if (partials_.empty()) return;
  std::vector<std::pair<Partials::Entry, const float*>> entries;
  for (const Partials& own : partials_) {
    for (const auto& entry : own.entries) entries.emplace_back(entry, &own.sums[entry.first]);
  }
  // One thread has all of a piece's entries for some columns, and in order.
  std::ranges::sort(entries, {}, [](const auto& each) {
    return std::tuple(each.first.sample, each.first.piece, each.first.columns.begin,
                      each.first.first);
  });

  std::vector<double> totals(program_->channels);
  for (const Instruction& instruction : program_->code) {
    if (!reduces_pixels(instruction.op)) continue;
    const Reduction reduction{instruction.op};
    const Array& array = program_->arrays[instruction.immediate];
    auto next = entries.begin();
    for (int64_t sample = 0; sample < program_->samples; ++sample) {
      std::ranges::fill(totals, reduction.start());
      for (; next != entries.end() && next->first.sample == sample; ++next) {
        const Range columns = next->first.columns;
        double* const total = &totals[columns.begin];
        for (int64_t c = 0; c < columns.size(); ++c)
          total[c] = reduction(total[c], double{next->second[c]});
        next->second += columns.size();
      }
      std::ranges::copy(totals, static_cast<float*>(array.data) + sample * array.sample_pitch);
    }
  }
}

}  // namespace jaxconv::cpu
