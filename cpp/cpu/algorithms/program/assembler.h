// Encodes the few x86-64 instructions that a loop over vectors needs, for AVX2 or AVX-512.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

namespace jaxconv::cpu::x86 {

enum Gpr : uint8_t { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15 };

// One of 16 registers. With AVX-512 it is a pair, `number` and `number + 16`, so that two chains of
// instructions hide each other's latency.
struct Vector {
  uint8_t number;
};

inline constexpr Vector kNone{0xff};   // the second operand of an instruction that has only two
inline constexpr Vector kScratch{15};  // with AVX2, `compare` overwrites it

// Element `index` of an array at `base`, or `position` bytes into the code.
struct Address {
  Gpr base = rax;
  Gpr index = rax;
  int position = -1;
  unsigned element_bytes = 4;  // or 2
};

// The fields of a VEX or EVEX prefix that an instruction fixes, and the byte after it.
struct Opcode {
  uint8_t prefix;  // none, 66 or F3
  uint8_t map;     // 0F, 0F38 or 0F3A
  uint8_t code;
  int immediate = -1;  // if it has one
};

inline constexpr Opcode kLoad{0, 1, 0x10};
inline constexpr Opcode kStore{0, 1, 0x11};
inline constexpr Opcode kLoadHalfWords{1, 2, 0x33};  // each into the low half of a word
inline constexpr Opcode kSqrt{0, 1, 0x51};
inline constexpr Opcode kAnd{0, 1, 0x54};
inline constexpr Opcode kOr{0, 1, 0x56};
inline constexpr Opcode kAdd{0, 1, 0x58};
inline constexpr Opcode kMultiply{0, 1, 0x59};
inline constexpr Opcode kSubtract{0, 1, 0x5c};
inline constexpr Opcode kMin{0, 1, 0x5d};
inline constexpr Opcode kDivide{0, 1, 0x5e};
inline constexpr Opcode kMax{0, 1, 0x5f};
inline constexpr Opcode kAddWords{1, 1, 0xfe};
inline constexpr Opcode kAddProduct{1, 2, 0xb8};  // first += second * third
inline constexpr Opcode kRound{1, 3, 0x08, 8};    // to the nearest, quietly

enum Predicate : uint8_t { kEqual = 0, kUnordered = 3, kAtLeast = 0x1d, kGreater = 0x1e };

class Assembler {
 public:
  explicit Assembler(bool has_avx512) : has_avx512_(has_avx512) {}

  std::vector<uint8_t> bytes;

  unsigned register_bytes() const { return has_avx512_ ? 64 : 32; }
  unsigned lanes() const { return halves() * register_bytes() / 4; }  // of a Vector

  int position() const { return static_cast<int>(bytes.size()); }
  void byte(unsigned value) { bytes.push_back(static_cast<uint8_t>(value)); }
  void word(uint32_t value) {
    for (unsigned shift = 0; shift < 32; shift += 8) byte(value >> shift);
  }

  void vector(Opcode opcode, Vector first, Vector second, Vector third) {
    for (unsigned half = 0; half < halves(); ++half)
      on_registers(opcode, in(half, first), in(half, second), in(half, third));
  }

  // Both halves read the same constant. With one, the opcode must have no immediate.
  void vector(Opcode opcode, Vector first, Vector second, const Address& third) {
    for (unsigned half = 0; half < halves(); ++half) {
      const bool is_constant = third.position >= 0;
      prefix(opcode, in(half, first), in(half, second), high(third.index), high(third.base));
      operands(is_constant ? kDirect : kShortOffset, first.number,
               is_constant ? kRelative : kIndexed);
      if (is_constant) {
        word(third.position - position() - 4);
      } else {
        operands(third.element_bytes / 2, third.index, third.base);
        byte(half);  // EVEX counts it in registers, and rbp and r13 cannot do without it
      }
      if (opcode.immediate >= 0) byte(opcode.immediate);
    }
  }

  // Sets the mask that the next two read.
  void compare(Vector a, Vector b, Predicate predicate) {
    for (unsigned half = 0; half < halves(); ++half) {
      const unsigned mask = has_avx512_ ? mask_of(half) : kScratch.number;
      on_registers({0, 1, 0xc2, predicate}, mask, in(half, a), in(half, b));
    }
  }
  void select(Vector to, Vector yes, Vector no) {
    if (has_avx512_) return masked({1, 2, 0x65}, to, no, yes);
    vector({1, 3, 0x4a, kScratch.number * 16}, to, no, yes);
  }
  void set_all_bits(Vector where_masked) {
    const Vector to = where_masked;
    if (has_avx512_) return masked({1, 3, 0x25, 0xff}, to, to, to);
    vector(kOr, to, to, kScratch);
  }

  void shift_right(Vector to, Vector from, int bits) { shift(2, to, from, bits); }
  void shift_left(Vector to, Vector from, int bits) { shift(6, to, from, bits); }

  // Each word must fit 16 bits. With AVX2, it overwrites them and kScratch.
  void store_half_words(const Address& to, Vector words) {
    if (has_avx512_) return vector({2, 2, 0x33}, words, kNone, to);
    constexpr uint8_t kExtractHalf = 0x39;
    vector({1, 3, kExtractHalf, 1}, words, kNone, kScratch);
    vector({1, 2, 0x2b}, words, words, kScratch);
    vector({1, 3, kExtractHalf, 0}, words, kNone, to);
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

  static unsigned high(unsigned number) { return number >> 3U & 1U; }
  static unsigned higher(unsigned number) { return number >> 4U; }
  static unsigned mask_of(unsigned half) { return 1 + half; }

  unsigned halves() const { return has_avx512_ ? 2 : 1; }

  static unsigned in(unsigned half, Vector vector) {
    return vector.number == kNone.number ? 0 : vector.number + 16 * half;
  }

  void operands(unsigned mode, unsigned middle, unsigned low) {
    byte(mode << 6U | (middle & 7U) << 3U | (low & 7U));
  }
  void prefix(Opcode opcode, unsigned first, unsigned second, unsigned x, unsigned b,
              unsigned mask = 0) {
    const unsigned extensions = ~(high(first) << 2U | x << 1U | b) << 5U;
    byte(has_avx512_ ? 0x62 : 0xc4);
    byte(extensions | (has_avx512_ ? (~higher(first) & 1U) << 4U : 0) | opcode.map);
    byte((~second & 15U) << 3U | 4U | opcode.prefix);  // in VEX, the 4 asks for 256 bits
    if (has_avx512_) byte(0x40U | (~higher(second) & 1U) << 3U | mask);  // and here 0x40 for 512
    byte(opcode.code);
  }
  void on_registers(Opcode opcode, unsigned first, unsigned second, unsigned third,
                    unsigned mask = 0) {
    prefix(opcode, first, second, higher(third), high(third), mask);
    operands(kRegister, first, third);
    if (opcode.immediate >= 0) byte(opcode.immediate);
  }
  void shift(unsigned kind, Vector to, Vector from, int bits) {
    for (unsigned half = 0; half < halves(); ++half)
      on_registers({1, 1, 0x72, bits}, kind, in(half, to), in(half, from));
  }
  void masked(Opcode opcode, Vector first, Vector second, Vector third) {
    for (unsigned half = 0; half < halves(); ++half)
      on_registers(opcode, in(half, first), in(half, second), in(half, third), mask_of(half));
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

  bool has_avx512_;
};

}  // namespace jaxconv::cpu::x86
