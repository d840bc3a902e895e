// The card being emulated.
#pragma once

#include <cstdint>
#include <string_view>

namespace jaxconv::emulator {

// Throws std::invalid_argument for an architecture other than sm_80 and sm_90.
void use_architecture(std::string_view name);

// Runs blocks, warps and lanes from the last to the first. A right kernel gives the same bits.
void run_backwards(bool backwards);

// Makes the next launch fail, as a card may.
void fail_next_launch();

int64_t launch_count();

}  // namespace jaxconv::emulator
