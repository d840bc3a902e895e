#include "cpu/algorithms/program/absorb.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

namespace jaxconv::cpu {
namespace {

// Takes instructions off a value, from the last to the first.
class Peeler {
 public:
  Peeler(const Program& program, int64_t value) : program_(program), value_(value) {}

  // Whether the epilogue can do what it found.
  bool activation(Epilogue& epilogue) {
    const bool is_capped = bound(Op::kMin, 6);
    if (bound(Op::kMax, 0)) {
      epilogue.activation = is_capped ? Activation::kRelu6 : Activation::kRelu;
      return true;
    }
    if (is_capped || leak(epilogue)) return !is_capped;
    const Instruction& last = program_.code[value_];
    const auto is_own_gate = [&](const Instruction& other) {
      return other.op == Op::kLogistic && std::ranges::count(last.used(), other.operands[0]) > 0;
    };
    if (peel(Op::kMultiply, is_own_gate)) epilogue.activation = Activation::kSilu;
    return true;
  }

  void residual(Epilogue& epilogue) {
    epilogue.beta = 1;
    peel(Op::kAdd, [&](const Instruction& other) {
      if (other.op != Op::kLoad || other.immediate >= program_.operands) return false;
      const Array& array = program_.arrays[other.immediate];
      const bool is_whole = array.is_dense() && array.sample_pitch != 0;
      if (is_whole && array.type == Element::kFloat32) epilogue.c = array.data;
      return epilogue.c != nullptr;
    });
  }

  void affine(Epilogue& epilogue) {
    const Instruction& last = program_.code[value_];
    const auto operand = [&](int n) { return table(program_.code[last.operands[n]]); };
    if (last.op == Op::kScaleShift && operand(1) && operand(2) && operand(3)) {
      epilogue.centre = operand(1);
      epilogue.scale = operand(2);
      epilogue.bias = operand(3);
      value_ = last.operands[0];
    } else if (last.op == Op::kMultiplyAdd && operand(2)) {
      epilogue.bias = operand(2);
      peel(Op::kMultiplyAdd,
           [&](const Instruction& other) { return epilogue.scale = table(other); });
    } else if (!peel(Op::kAdd,
                     [&](const Instruction& other) { return epilogue.bias = table(other); }) &&
               !epilogue.c) {
      // The epilogue would join this product to any addition, and the program has rounded it.
      peel(Op::kMultiply, [&](const Instruction& other) { return epilogue.scale = table(other); });
    }
  }

  bool has_reached_the_sums() const {
    const Instruction& left = program_.code[value_];
    return left.op == Op::kLoad && left.immediate == program_.operands;
  }

 private:
  static bool is_number(const Instruction& each, float number) {
    return each.op == Op::kConstant && each.immediate == std::bit_cast<uint32_t>(number);
  }

  bool bound(Op op, float limit) {
    return peel(op, [&](const Instruction& other) { return is_number(other, limit); });
  }

  // z >= 0 ? z : leak * z
  bool leak(Epilogue& epilogue) {
    const Instruction& last = program_.code[value_];
    const auto [z, limit, above, below] = last.operands;
    if (last.op != Op::kIfAtLeast || !is_number(program_.code[limit], 0) || above != z)
      return false;
    Peeler product(program_, below);
    const auto is_leak = [&](const Instruction& other) {
      epilogue.leak = std::bit_cast<float>(static_cast<uint32_t>(other.immediate));
      return other.op == Op::kConstant;
    };
    if (!product.peel(Op::kMultiply, is_leak) || product.value_ != z) return false;
    epilogue.activation = Activation::kLeakyRelu;
    value_ = z;
    return true;
  }

  // For an operation whose first two operands commute.
  bool peel(Op op, const auto& accepts) {
    const Instruction& last = program_.code[value_];
    for (int other = 1; other >= 0 && last.op == op; --other) {
      if (!accepts(program_.code[last.operands[other]])) continue;
      value_ = last.operands[1 - other];
      return true;
    }
    return false;
  }

  // Null, unless it loads one value for each channel.
  const void* table(const Instruction& each) const {
    if (each.op != Op::kLoad) return nullptr;
    const Array& array = program_.arrays[each.immediate];
    const bool has_one_row =
        array.pixel_pitch == 0 && (array.sample_pitch == 0 || program_.samples == 1);
    return has_one_row && array.channel_pitch == 1 ? array.data : nullptr;
  }

  const Program& program_;
  int64_t value_;
};

// The program without that store, and with its value loaded in place of the sums. There is none if
// something else needs the sums.
std::optional<Program> after_store(const Program& program, int64_t store) {
  const int64_t stored = program.code[store].operands[0];
  const Instruction load{Op::kLoad, program.operands};
  std::vector<bool> is_needed(program.code.size());
  for (int64_t i = std::ssize(program.code) - 1; i >= 0; --i) {
    const Instruction& each = program.code[i];
    if (each.op >= Op::kStore && each.op < Op::kAdd) is_needed[i] = i != store;
    if (!is_needed[i] || i == stored) continue;
    if (each.op == load.op && each.immediate == load.immediate) return {};
    for (const int64_t operand : each.used()) is_needed[operand] = true;
  }

  Program rest{program.samples, program.pixels, program.channels, {}, program.operands};
  std::vector<int64_t> places(program.code.size());
  for (int64_t i = 0; i < std::ssize(program.code); ++i) {
    if (!is_needed[i]) continue;
    places[i] = std::ssize(rest.code);
    Instruction& each = rest.code.emplace_back(i == stored ? load : program.code[i]);
    for (size_t n = 0; n < each.used().size(); ++n) each.operands[n] = places[each.operands[n]];
  }
  if (!rest.code.empty()) rest.arrays = program.arrays;
  return rest;
}

}  // namespace

bool absorb_tail(Call& call, Program& tail) {
  Epilogue epilogue = call.epilogue;
  const bool is_plain = epilogue.type == DType::kFloat32 && call.problem.type != DType::kInt8 &&
                        epilogue.alpha == 1 && !epilogue.bias && !epilogue.scale && !epilogue.c &&
                        epilogue.activation == Activation::kNone;
  const auto store = std::ranges::find_if(tail.code, [&](const Instruction& each) {
    return each.op == Op::kStore && each.immediate == tail.operands;
  });
  if (!is_plain || store == tail.code.end()) return false;

  Peeler peeler(tail, store->operands[0]);
  if (!peeler.activation(epilogue)) return false;
  peeler.residual(epilogue);
  peeler.affine(epilogue);
  if (!peeler.has_reached_the_sums()) return false;
  auto rest = after_store(tail, store - tail.code.begin());
  if (!rest) return false;
  tail = std::move(*rest);
  call.epilogue = epilogue;
  return true;
}

}  // namespace jaxconv::cpu
