// How often the fast paths that change no result have been taken, so that tests can see them.
#pragma once

#include <atomic>
#include <cstdint>

namespace jaxconv::cpu {

inline std::atomic<int64_t> assembled_runs = 0;  // interpreters that have run an assembled loop
inline std::atomic<int64_t> absorbed_tails = 0;

inline void count_one(std::atomic<int64_t>& counter) {
  counter.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace jaxconv::cpu
