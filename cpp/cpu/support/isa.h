// The instruction sets of this build, and the one in use.
#pragma once

#include <span>
#include <string_view>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/program.h"
#include "cpu/kernels/streaming.h"

namespace jaxconv::cpu {

struct Isa {
  std::string_view name;
  const KernelSet* kernels;
  const StreamingSet* streaming;
  const ProgramKernels* program;
  bool runs_here;
  bool has_pairs = false;  // bfloat16 dot products
  bool has_quads = false;  // int8 dot products
  int pair_cost = 1;       // see Hardware
  int fma_cost = 1;
  bool has_amx = false;
  // Linux gives a process AMX only on request, and refuses if a thread has a small signal stack.
  // It may be called only with `has_amx`.
  bool (*is_amx_granted)() = nullptr;
  const KernelSet* half_kernels = nullptr;  // for vectors of half the width
  bool splits_bytes = false;                // see Hardware

  bool runs_loops() const { return name.starts_with("avx"); }  // see program/loops.h
};

// The fastest first.
std::span<const Isa> built_isas();

const Isa& current_isa();
const StreamingKernels& streaming_kernels(DType type);  // of the current one

// Throws std::invalid_argument if this CPU cannot run it.
void use_isa(std::string_view name);

}  // namespace jaxconv::cpu
