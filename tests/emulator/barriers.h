// Barriers in shared memory, and the copy engine's copies that count towards them.
//
// A copy's destination is NaN from its start until a thread sees its barrier's phase end. Functions
// that return a string return a fault, or null.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "copy_engine.h"
#include "shared_memory.h"

namespace jaxconv::emulator {

class Barriers {
 public:
  static constexpr const char* kMissing = "a barrier is used before it has been created";

  explicit Barriers(SharedMemory& shared) : shared_(shared) {}

  const char* create(const uint64_t* barrier, int arrivals);
  void publish();
  const char* arrive(const uint64_t* barrier, int expected_bytes);
  const char* start_copy(const uint64_t* barrier, void* to, Rows rows);

  bool exists(const uint64_t* barrier) const { return barriers_.contains(barrier); }
  bool has_ended(const uint64_t* barrier, unsigned parity);
  bool has_copies() const;

 private:
  struct Copy {
    uint8_t* to;
    std::vector<uint8_t> bytes;
  };
  struct Barrier {
    int arrivals = 0;
    int missing_arrivals = 0;
    int64_t missing_bytes = 0;
    unsigned parity = 0;
    bool is_published = false;
    std::vector<Copy> copies = {};

    void end_phase_if_complete();
  };

  void land(const Copy& copy);

  SharedMemory& shared_;
  std::map<const uint64_t*, Barrier> barriers_;
};

}  // namespace jaxconv::emulator
