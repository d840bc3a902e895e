// Compiles each run of a program's short instructions into one loop of machine code.
//
// An interpreted instruction loads its operands and stores its result, which takes several times as
// long as its arithmetic. A loop keeps them in registers, and gives the same bits. Long operations,
// such as exp, gain nothing from that and stay with their kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "core/program.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {

struct Loop {
  Range instructions;
  std::vector<int64_t> values;  // whose strips it reads or writes; a store stands for its array
  int64_t unit = 1;  // a strip must be a multiple of it, since a sum must not run into the padding

  // `period` is that of the strips that repeat.
  void (*run)(float* const* strips, int64_t count, int64_t period) = nullptr;
};

struct Loops {
  std::vector<Loop> in_order;
  std::vector<bool> moves;  // for each instruction, whether it is a load or a store that they do
};

struct CompiledLoops {
  Loops on_copies;
  Loops in_place;  // for a strip that is one run of whole units: they convert bfloat16 themselves
};

// They are kept for as long as the process lives. It gives null where the CPU lacks AVX2, or the
// system forbids new code.
const CompiledLoops* loops_of(const Program& program);

}  // namespace jaxconv::cpu
