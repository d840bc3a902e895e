// Runs independent items on XLA's thread pool.
//
// A handler may itself be on a pool thread, with all the others busy, so it must never wait for a
// task to start. The caller works through the items too, and waits only for those already claimed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

struct Pool {
  int threads = 1;  // the caller included
  std::function<void(std::function<void()>)> schedule;
  bool wakes = true;  // or else only threads that have just helped with another loop take part

  // Waking a thread costs more than copying a few elements.
  Pool for_copying(int64_t elements) const {
    if (elements >= 1 << 15) return *this;
    return elements >= 1 << 13 ? Pool{std::min(threads, 2), schedule, false} : Pool{};
  }
  Pool for_streaming(int64_t elements) const { return for_copying(elements / 2); }
};

// The items that fall to one thread, which claims them as it goes. That depends on timing, so an
// item's result must not depend on its share.
class Share {
 public:
  Share(int thread, std::function<Range()> claim) : thread_(thread), claim_(std::move(claim)) {}

  // It is below the pool's number of threads, and no other share of the loop has it.
  int thread() const { return thread_; }

  void for_each_range(const auto& visit) const {
    for (Range range = claim_(); range.size() > 0; range = claim_()) visit(range);
  }

  void for_each(const auto& visit) const {
    for_each_range([&](Range range) {
      for (int64_t item = range.begin; item < range.end; ++item) visit(item);
    });
  }

 private:
  int thread_;
  std::function<Range()> claim_;
};

void run_loop(const Pool& pool, int64_t count, const std::function<void(const Share&)>& work);

// Calls work(share) once on each thread that gets any of the items [0, count), so that a thread
// sets up its state once. `work` must go through its whole share. What it throws is thrown again.
void share_out(const Pool& pool, int64_t count, const auto& work) {
  run_loop(pool, count, std::cref(work));  // A copy of `work` might be allocated.
}

// For work without such state: calls body(begin, end) on disjoint ranges.
void parallel_for(const Pool& pool, int64_t count, const auto& body) {
  share_out(pool, count, [&](const Share& share) {
    share.for_each_range([&](Range range) { body(range.begin, range.end); });
  });
}

}  // namespace jaxconv::cpu
