// The copy engine's stores. Each reads its shared memory as late as it may, when it is waited for,
// so a box that is filled again too soon gives wrong results.
#pragma once

#include <vector>

#include "copy_engine.h"
#include "shared_memory.h"

namespace jaxconv::emulator {

class BoxStores {
 public:
  BoxStores(const SharedMemory& shared, int threads) : shared_(shared), threads_(threads) {}

  void note_write(int thread) { threads_[thread].has_unpublished = true; }
  void publish(int thread) { threads_[thread].has_unpublished = false; }

  // Null, or the fault.
  const char* start(int thread, const TensorMap& map, const void* from, Coordinates at);
  void wait(int thread, size_t pending);
  bool has_pending() const;

 private:
  struct Store {
    TensorMap map;
    const uint8_t* from;
    Coordinates at;
  };
  struct Thread {
    bool has_unpublished = false;
    std::vector<Store> stores;
  };

  const SharedMemory& shared_;
  std::vector<Thread> threads_;
};

}  // namespace jaxconv::emulator
