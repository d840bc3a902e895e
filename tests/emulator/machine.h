// The card being emulated.
#pragma once

#include <cstdint>
#include <string_view>

#include "block.h"

namespace jaxconv::emulator {

// Throws std::invalid_argument for an architecture that it does not know.
void use_architecture(std::string_view name);

void set_options(const Options& options);

// Makes the next launch fail, as a card may.
void fail_next_launch();

struct Counts {
  int64_t launches = 0;
  BankCounts banks;
};

// Since the last call.
Counts take_counts();

}  // namespace jaxconv::emulator
