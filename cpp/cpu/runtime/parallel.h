// Runs independent items on XLA's thread pool.
//
// A handler may itself be on a pool thread, with all the others busy, so it must never wait for a
// task to start. The caller works through the items too, and waits only for those already claimed.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxconv::cpu {

struct Pool {
  int threads = 1;  // the caller included
  std::function<void(std::function<void()>)> schedule;

  // Waking a thread costs more than copying a few elements.
  Pool for_copying(int64_t elements) const { return elements < (1 << 15) ? Pool{} : *this; }
  Pool for_streaming(int64_t elements) const { return for_copying(elements / 2); }
};

// Calls body(begin, end) on disjoint ranges that cover [0, count), and rethrows what it throws.
// The ranges depend on timing, so an item's result must not depend on its range.
void parallel_for(const Pool& pool, int64_t count,
                  const std::function<void(int64_t, int64_t)>& body);

}  // namespace jaxconv::cpu
