// Element-wise arithmetic and sums over arrays [samples, pixels, channels], in one pass.
//
// A program is a list of instructions, each of which names earlier ones as its operands. All values
// are float32, and a truth is 1 or 0. A program runs by itself, or as the tail of a pass, on each
// part of the pass's result as soon as that is written.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/op.h"

namespace jaxconv {

struct Instruction {
  Op op;
  int64_t immediate = 0;
  int64_t operands[kMaxOperands] = {};

  std::span<const int64_t> used() const {
    return std::span(operands).first(kOps[static_cast<int>(op)].operands);
  }
};

constexpr int64_t bytes_of(Element type) {
  if (type == Element::kFloat32 || type == Element::kInt32) return 4;
  return type == Element::kBFloat16 || type == Element::kFloat16 ? 2 : 1;
}

// Pitches are in elements. An array is constant along an axis whose pitch is zero.
struct Array {
  void* data;
  Element type;
  int64_t sample_pitch;
  int64_t pixel_pitch;
  int64_t channel_pitch;  // 0 or 1. If both vary, the pixels are dense.

  bool is_dense() const { return pixel_pitch != 0 && channel_pitch != 0; }
  void* sample(int64_t n) const {
    return static_cast<char*>(data) + n * sample_pitch * bytes_of(type);
  }
};

struct Program {
  int64_t samples = 1;
  int64_t pixels = 1;
  int64_t channels = 1;
  std::vector<Array> arrays = {};
  int64_t operands = 0;  // the first arrays, which are not written
  std::vector<Instruction> code = {};

  int64_t size() const { return samples * pixels * channels; }

  void for_each_address(const auto& visit) {
    for (Array& array : arrays) visit(array.data);
  }

  // Whether what an instruction holds is the same for all pixels of a sample.
  bool repeats(const Instruction& each) const {
    if (each.op == Op::kLoad) return arrays[each.immediate].pixel_pitch == 0;
    return each.op == Op::kConstant || reduces_pixels(each.op);
  }

  // For each instruction, the last one that uses it, or else zero.
  template <class Indices = std::vector<int64_t>>
  Indices last_uses() const {
    Indices uses(code.size());
    for (int64_t i = 0; i < std::ssize(code); ++i) {
      for (const int64_t operand : code[i].used()) uses[operand] = i;
    }
    return uses;
  }

  // Whether a store may be done as soon as its value is computed: no load of its array is in use.
  bool may_store_early(const Instruction& store, std::span<const int64_t> last_uses) const {
    for (int64_t i = 0; i < std::ssize(code); ++i) {
      const bool reads = code[i].op == Op::kLoad && code[i].immediate == store.immediate;
      if (reads && last_uses[i] > store.operands[0]) return false;
    }
    return code[store.operands[0]].op >= Op::kAdd;
  }
};

}  // namespace jaxconv
