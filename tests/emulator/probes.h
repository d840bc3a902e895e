// Small kernels, right and wrong, with which the tests check the emulator itself.
#pragma once

#include <string_view>
#include <vector>

namespace jaxconv::emulator {

// Launches one block, and returns what each thread wrote.
std::vector<float> run_probe(std::string_view name, int threads, int shared_bytes);

}  // namespace jaxconv::emulator
