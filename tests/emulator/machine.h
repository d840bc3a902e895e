// The card being emulated.
#pragma once

#include <cstdint>
#include <set>
#include <string_view>

#include "block.h"

namespace jaxconv::emulator {

// Throws std::invalid_argument for an architecture that it does not know. The kernels count as
// compiled for `compiled_for`, and the card has that many
// multiprocessors. With 0, either is the architecture's own.
void use_architecture(std::string_view name, int compiled_for, int multiprocessors);

void set_options(const Options& options);

// Makes the next launch fail, as a card may.
void fail_next_launch();

struct Counts {
  int64_t launches = 0;
  BankCounts banks;
  int64_t copied_bytes = 0;      // from global to shared memory
  std::set<const void*> loaded;  // kernels
  std::set<const void*> launched;
};

// Since the last call.
Counts take_counts();

}  // namespace jaxconv::emulator
