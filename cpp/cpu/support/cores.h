// Which core a thread is on, where the system tells and lets it move.
#pragma once

#ifdef __linux__
#include <sched.h>
#endif

namespace jaxconv::cpu {

inline constexpr int kUnknownCore = -1;

#ifdef __linux__
inline int current_core() { return sched_getcpu(); }

// Moves this thread to another of its cores, if it has one. It may then run on all of them again.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
inline int current_core() { return kUnknownCore; }
inline void leave_core(int /*core*/) {}
#endif

}  // namespace jaxconv::cpu
