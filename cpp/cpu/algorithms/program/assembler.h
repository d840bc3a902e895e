// Encodes the few x86-64 instructions that a loop over AVX2 vectors needs.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

namespace jaxconv::cpu::x86 {

enum Gpr : uint8_t { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15 };

struct Ymm {
  uint8_t number;
};

// [base + index], or `position` bytes into the code.
struct Address {
  Gpr base = rax;
  Gpr index = rax;
  int position = -1;
};

// The fields of a VEX prefix that an instruction fixes, and the byte after it.
struct Opcode {
  uint8_t prefix;  // none, or 66
  uint8_t map;     // 0F, 0F38 or 0F3A
  uint8_t code;
};

inline constexpr Opcode kLoad{0, 1, 0x10};
inline constexpr Opcode kStore{0, 1, 0x11};
inline constexpr Opcode kSqrt{0, 1, 0x51};
inline constexpr Opcode kAnd{0, 1, 0x54};
inline constexpr Opcode kOr{0, 1, 0x56};
inline constexpr Opcode kAdd{0, 1, 0x58};
inline constexpr Opcode kMultiply{0, 1, 0x59};
inline constexpr Opcode kSubtract{0, 1, 0x5c};
inline constexpr Opcode kMin{0, 1, 0x5d};
inline constexpr Opcode kDivide{0, 1, 0x5e};
inline constexpr Opcode kMax{0, 1, 0x5f};
inline constexpr Opcode kCompare{0, 1, 0xc2};
inline constexpr Opcode kShiftWords{1, 1, 0x72};
inline constexpr Opcode kAddWords{1, 1, 0xfe};
inline constexpr Opcode kAddProduct{1, 2, 0xb8};  // first += second * third
inline constexpr Opcode kRound{1, 3, 0x08};
inline constexpr Opcode kBlend{1, 3, 0x4a};

// Immediates of kCompare.
enum Predicate : uint8_t { kEqual = 0, kUnordered = 3, kAtLeast = 0x1d, kGreater = 0x1e };

class Assembler {
 public:
  std::vector<uint8_t> bytes;

  int position() const { return static_cast<int>(bytes.size()); }
  void byte(unsigned value) { bytes.push_back(static_cast<uint8_t>(value)); }
  void word(uint32_t value) {
    for (unsigned shift = 0; shift < 32; shift += 8) byte(value >> shift);
  }

  // An instruction with two operands has Ymm{0} as its second.
  void vector(Opcode opcode, Ymm first, Ymm second, Ymm third) {
    vex(opcode, first, second, 0, third.number);
    operands(kRegister, first.number, third.number);
  }

  // No immediate may follow.
  void vector(Opcode opcode, Ymm first, Ymm second, const Address& third) {
    if (third.position >= 0) {
      vex(opcode, first, second, 0, 0);
      operands(kDirect, first.number, kRelative);
      return word(third.position - position() - 4);
    }
    vex(opcode, first, second, third.index, third.base);
    operands(kShortOffset, first.number, kIndexed);  // rbp and r13 cannot do without an offset
    operands(0, third.index, third.base);
    byte(0);
  }

  void compare(Ymm mask, Ymm a, Ymm b, Predicate predicate) {
    vector(kCompare, mask, a, b);
    byte(predicate);
  }
  void select(Ymm to, Ymm mask, Ymm yes, Ymm no) {
    vector(kBlend, to, no, yes);
    byte(unsigned{mask.number} << 4U);
  }
  void shift_right(Ymm to, Ymm from, unsigned bits) {
    vector(kShiftWords, Ymm{2}, to, from);
    byte(bits);
  }

  void push(Gpr value) { with_register(0x50, value); }
  void pop(Gpr value) { with_register(0x58, value); }
  void load(Gpr to, Gpr base, uint32_t offset) {
    wide({0x8b}, to, base, kLongOffset);
    word(offset);
  }
  void add(Gpr to, unsigned small) {
    wide({0x83}, rax, to);
    byte(small);
  }
  void clear(Gpr value) { wide({0x31}, value, value); }
  void compare(Gpr a, Gpr b) { wide({0x3b}, a, b); }
  void skip_unless_equal(unsigned count) {
    byte(0x75);
    byte(count);
  }
  void jump_if_below(int target) {
    byte(0x0f);
    byte(0x82);
    word(target - position() - 4);
  }
  void leave() { bytes.insert(bytes.end(), {0xc5, 0xf8, 0x77, 0xc3}); }  // vzeroupper; ret

  // Control-flow protection wants this wherever a function pointer leads.
  void enter() { bytes.insert(bytes.end(), {0xf3, 0x0f, 0x1e, 0xfa}); }

 private:
  enum Mode : uint8_t { kDirect, kShortOffset, kLongOffset, kRegister };
  static constexpr unsigned kIndexed = 4;
  static constexpr unsigned kRelative = 5;

  static unsigned high(unsigned number) { return number >> 3U; }

  void operands(unsigned mode, unsigned middle, unsigned low) {
    byte(mode << 6U | (middle & 7U) << 3U | (low & 7U));
  }
  void vex(Opcode opcode, Ymm first, Ymm second, unsigned index, unsigned base) {
    constexpr unsigned kWholeVector = 4;
    byte(0xc4);
    byte(~(high(first.number) << 2U | high(index) << 1U | high(base)) << 5U | opcode.map);
    byte((~unsigned{second.number} & 15U) << 3U | kWholeVector | opcode.prefix);
    byte(opcode.code);
  }
  void wide(std::initializer_list<uint8_t> code, Gpr first, Gpr second, Mode mode = kRegister) {
    byte(0x48U | high(first) << 2U | high(second));
    bytes.insert(bytes.end(), code);
    operands(mode, first, second);
  }
  void with_register(unsigned code, Gpr value) {
    byte(0x40U | high(value));
    byte(code | (value & 7U));
  }
};

}  // namespace jaxconv::cpu::x86
