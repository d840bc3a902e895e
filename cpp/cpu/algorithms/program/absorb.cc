#include "cpu/algorithms/program/absorb.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace jaxconv::cpu {
namespace {

// Takes instructions off a value, from the last to the first.
class Peeler {
 public:
  Peeler(const Program& program, int64_t value, int64_t replicas = 1)
      : program_(program), value_(value), replicas_(replicas) {}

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

  // The steps from a real value to a byte. Of those, the rounding must be there.
  bool quantisation(Rescaling& rescaling) {
    const Instruction& last = program_.code[value_];
    const auto [z, same, kept, otherwise] = last.operands;
    if (last.op != Op::kIfEqual || same != z || kept != z ||
        !is_number(program_.code[otherwise], 0))
      return false;
    value_ = z;
    limits(rescaling);
    peel_factor(Op::kAdd, rescaling.zero);
    if (program_.code[value_].op != Op::kRound) return false;
    value_ = program_.code[value_].operands[0];
    if (!rescaling.zero) limits(rescaling);
    const Instruction& quotient = program_.code[value_];
    if (quotient.op == Op::kDivide) rescaling.step = factor(program_.code[quotient.operands[1]]);
    if (rescaling.step) value_ = quotient.operands[0];
    return true;
  }

  void affine(Rescaling& rescaling) {
    const Instruction& last = program_.code[value_];
    if (last.op == Op::kMultiplyAdd) rescaling.shift = factor(program_.code[last.operands[2]]);
    peel_factor(rescaling.shift ? Op::kMultiplyAdd : Op::kMultiply, rescaling.scale);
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

  // Only whole numbers, which may limit a value before it is rounded or after.
  void limits(Rescaling& rescaling) {
    const auto limit = [&](Op op, float& kept) {
      return peel(op, [&](const Instruction& other) {
        const float number = factor(other).constant.value_or(NAN);
        if (number != std::round(number)) return false;
        kept = std::clamp(number, rescaling.least, rescaling.most);
        return true;
      });
    };
    while (limit(Op::kMax, rescaling.least) || limit(Op::kMin, rescaling.most)) {
    }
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

  void peel_factor(Op op, Factor& found) {
    peel(op, [&](const Instruction& other) { return static_cast<bool>(found = factor(other)); });
  }

  // It is left out unless each replica has one row of it, for all its pixels.
  Factor factor(const Instruction& each) const {
    if (each.op == Op::kConstant)
      return {.constant = std::bit_cast<float>(static_cast<uint32_t>(each.immediate))};
    if (each.op != Op::kLoad) return {};
    const Array& array = program_.arrays[each.immediate];
    const int64_t rows = array.sample_pitch == 0 ? 1 : program_.samples;
    return array.pixel_pitch == 0 && rows == replicas_ ? Factor{array.data, array.channel_pitch}
                                                       : Factor{};
  }

  // Null, unless it loads one value for each channel.
  const void* table(const Instruction& each) const {
    const Factor found = factor(each);
    return found.pitch == 1 ? found.values : nullptr;
  }

  const Program& program_;
  int64_t value_;
  int64_t replicas_;
};

bool is_an_end(const Instruction& each) { return each.op >= Op::kStore && each.op < Op::kAdd; }

// Of the pass's own result. It is the end of the code if there is none.
auto store_over_the_sums(const Program& tail) {
  return std::ranges::find_if(tail.code, [&](const Instruction& each) {
    return each.op == Op::kStore && each.immediate == tail.operands;
  });
}

// The program without that store, and with its value loaded in place of the sums. There is none if
// something else needs the sums.
std::optional<Program> after_store(const Program& program, int64_t store) {
  const int64_t stored = program.code[store].operands[0];
  const Instruction load{Op::kLoad, program.operands};
  std::vector<bool> is_needed(program.code.size());
  for (int64_t i = std::ssize(program.code) - 1; i >= 0; --i) {
    const Instruction& each = program.code[i];
    if (is_an_end(each)) is_needed[i] = i != store;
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
  const auto store = store_over_the_sums(tail);
  if (!is_plain || store == tail.code.end()) return false;

  Peeler peeler(tail, store->operands[0], call.problem.replicas);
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

std::optional<Rescaling> absorb_rescaling(Call& call, Program& tail) {
  if (call.problem.type != DType::kInt8 || call.epilogue.type != DType::kFloat32) return {};
  auto store = store_over_the_sums(tail);
  // Sums in float32 are only for the tail, so they need not be written if it writes only bytes.
  const bool gives_bytes = store == tail.code.end();
  if (gives_bytes) {
    if (std::ranges::count_if(tail.code, is_an_end) != 1) return {};
    store = std::ranges::find_if(tail.code, is_an_end);
    if (bytes_of(tail.arrays[store->immediate].type) != 1) return {};
  }

  Peeler peeler(tail, store->operands[0]);
  Rescaling rescaling;
  rescaling.gives_bytes = gives_bytes;
  Epilogue real;
  if (gives_bytes && !peeler.quantisation(rescaling)) return {};
  if (!peeler.activation(real) || !fits_a_tile(real)) return {};
  rescaling.activation = real.activation;
  rescaling.leak = static_cast<float>(real.leak);
  peeler.affine(rescaling);
  auto rest = after_store(tail, store - tail.code.begin());
  if (!peeler.has_reached_the_sums() || !rest) return {};
  if (gives_bytes) {
    call.epilogue.result = tail.arrays[store->immediate].data;
    call.epilogue.type = DType::kInt8;
  }
  tail = std::move(*rest);
  return rescaling;
}

}  // namespace jaxconv::cpu
