#include "cpu/algorithms/program/absorb.h"

#include <bit>

#include "core/program.h"

namespace jaxconv::cpu {
namespace {

// Takes instructions off a value, from the last to the first.
class Peeler {
 public:
  Peeler(const Program& program, int64_t value) : program_(program), value_(value) {}

  bool bound(Op op, float limit) {
    return peel(op, [&](const Instruction& other) {
      return other.op == Op::kConstant && other.immediate == std::bit_cast<uint32_t>(limit);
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
    } else {
      peel(Op::kAdd, [&](const Instruction& other) { return epilogue.bias = table(other); });
      peel(Op::kMultiply, [&](const Instruction& other) { return epilogue.scale = table(other); });
    }
  }

  bool has_reached_the_sums() const {
    const Instruction& left = program_.code[value_];
    return left.op == Op::kLoad && left.immediate == program_.operands;
  }

 private:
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

}  // namespace

Epilogue absorbed(const Epilogue& epilogue) {
  const Program& tail = *epilogue.tail;
  const bool is_plain = epilogue.type == DType::kFloat32 && epilogue.alpha == 1 && !epilogue.bias &&
                        !epilogue.scale && !epilogue.c && epilogue.activation == Activation::kNone;
  const bool has_one_result = std::ssize(tail.arrays) == tail.operands + 1 && !tail.code.empty() &&
                              tail.code.back().op == Op::kStore;
  if (!is_plain || !has_one_result) return epilogue;

  Epilogue whole = epilogue;
  whole.tail = nullptr;
  Peeler peeler(tail, tail.code.back().operands[0]);
  const bool is_capped = peeler.bound(Op::kMin, 6);
  const bool is_rectified = peeler.bound(Op::kMax, 0);
  if (is_rectified) whole.activation = is_capped ? Activation::kRelu6 : Activation::kRelu;
  peeler.affine(whole);
  return peeler.has_reached_the_sums() && (is_rectified || !is_capped) ? whole : epilogue;
}

}  // namespace jaxconv::cpu
