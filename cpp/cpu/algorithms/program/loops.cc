#include "cpu/algorithms/program/loops.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "core/recent.h"
#include "cpu/algorithms/program/assembler.h"
#include "cpu/support/isa.h"

namespace jaxconv::cpu {
namespace {

using x86::Address;
using x86::Gpr;
using x86::kNone;
using x86::kScratch;
using x86::Vector;

constexpr size_t kMaxPrograms = 4096;  // each takes a page or two
constexpr uint32_t kSign = 0x80000000U;

// The arguments come in rdi, rsi and rdx.
constexpr Gpr kStrips = x86::rdi;
constexpr Gpr kSize = x86::rsi;
constexpr Gpr kPeriod = x86::rdx;
constexpr Gpr kInStrip = x86::rax;
constexpr Gpr kInTable = x86::rcx;
constexpr Gpr kAnyPointer = x86::r8;  // for the strips that get no register of their own
constexpr Gpr kPointers[] = {x86::r9,  x86::r10, x86::r11, x86::rbx, x86::rbp,
                             x86::r12, x86::r13, x86::r14, x86::r15};

bool is_nan(const Instruction& constant) {
  return std::isnan(std::bit_cast<float>(static_cast<uint32_t>(constant.immediate)));
}

bool is_short(Op op) {
  return reduces_pixels(op) || op == Op::kSqrt || (op >= Op::kAdd && op <= Op::kToBFloat16);
}

bool loads_long_nans(const Program& program, const Instruction& each) {
  if (each.op != Op::kLoad) return false;
  const Element type = program.arrays[each.immediate].type;
  return type == Element::kFloat32 || type == Element::kFloat16;
}

// Whether each value may be a NaN with bits in its lower half, which rounding could carry away.
// Arithmetic only hands on its operands' NaN, or makes a short one.
std::vector<bool> find_long_nans(const Program& program) {
  std::vector<bool> found;
  for (const Instruction& each : program.code) {
    const bool inherits = std::ranges::any_of(each.used(), [&](int64_t n) { return found[n]; });
    const bool is_own = each.op == Op::kConstant ? is_nan(each) : loads_long_nans(program, each);
    const bool is_library = each.op >= Op::kAdd && !is_short(each.op);
    found.push_back(each.op != Op::kToBFloat16 && (inherits || is_own || is_library));
  }
  return found;
}

// The loads and stores of bfloat16 that loops can do, because only loops touch their values.
std::vector<bool> find_moves(const Program& program) {
  const std::vector<int64_t> last_uses = program.last_uses();
  std::vector<bool> moves;
  for (const Instruction& each : program.code) {
    const bool is_move = each.op == Op::kLoad || each.op == Op::kStore;
    const Array* const array = is_move ? &program.arrays[each.immediate] : nullptr;
    moves.push_back(array && array->type == Element::kBFloat16 && array->is_dense() &&
                    (each.op == Op::kLoad || (is_short(program.code[each.operands[0]].op) &&
                                              program.may_store_early(each, last_uses))));
    for (const int64_t operand : each.used()) moves[operand] = moves[operand] && is_short(each.op);
  }
  return moves;
}

// Writes one loop, with as many instructions as the registers have room for.
class Writer {
 public:
  Writer(const Program& program, const std::vector<bool>& moves, int64_t first)
      : program_(program),
        moves_(moves),
        last_uses_(program.code.size()),
        has_long_nans_(find_long_nans(program)),
        registers_(program.code.size(), -1) {
    loop.instructions = {first, first};
    for (int64_t i = 0; i < std::ssize(program.code); ++i) {
      for (const int64_t operand : program.code[i].used()) {
        if (!moves[i]) last_uses_[operand] = i;
      }
    }
  }

  // The constants come first, so the code starts at the position that this returns.
  int write(x86::Assembler& code) {
    int64_t& end = loop.instructions.end;
    while (end < std::ssize(program_.code) && is_short(program_.code[end].op) && has_room(end))
      ++end;
    code_ = &code;
    const auto own = std::span(program_.code).first(end).subspan(loop.instructions.begin);
    if (std::ranges::any_of(own, reduces_pixels, &Instruction::op)) loop.unit = code.lanes();
    write_constants();
    const int entry = code.position();
    list_values();
    const auto pointers =
        std::span(kPointers).first(std::min(std::size(kPointers), loop.values.size()));
    code.enter();
    for (size_t i = 0; i < pointers.size(); ++i) {
      code.push(pointers[i]);
      code.load(pointers[i], kStrips, i * sizeof(float*));
    }
    code.clear(kInStrip);
    code.clear(kInTable);
    hold_constants();

    const int top = code.position();
    for (int64_t i = loop.instructions.begin; i < end; ++i) write_instruction(i);
    code.add(kInTable, code.lanes());
    code.compare(kInTable, kPeriod);
    code.skip_unless_equal(3);
    code.clear(kInTable);
    code.add(kInStrip, code.lanes());
    code.compare(kInStrip, kSize);
    code.jump_if_below(top);

    for (size_t i = pointers.size(); i-- > 0;) code.pop(pointers[i]);
    code.leave();
    return entry;
  }

  Loop loop;

 private:
  static constexpr int kRegisters = 15;
  static constexpr int kMaxLength = 24;  // machine instructions, so that several turns overlap

  // Beside the values that are still needed, an instruction takes its operands and its result.
  bool has_room(int64_t next) const {
    int live = 0;
    int length = 0;
    for (int64_t i = loop.instructions.begin; i < next; ++i) {
      live += last_uses_[i] >= next;
      length += program_.code[i].op == Op::kToBFloat16 ? 5 : 2;
    }
    const bool is_rounding = program_.code[next].op == Op::kToBFloat16;
    return live + kMaxOperands + 1 <= kRegisters && (length < kMaxLength || is_rounding);
  }

  bool is_inside(int64_t value) const { return value >= loop.instructions.begin; }
  bool is_written(int64_t value) const { return last_uses_[value] >= loop.instructions.end; }

  void write_constants() {
    const auto add = [&](uint32_t bits) {
      if (!constants_.emplace(bits, code_->position()).second) return;
      for (unsigned at = 0; at < code_->register_bytes(); at += sizeof bits) code_->word(bits);
    };
    while (code_->position() % code_->register_bytes() != 0) code_->byte(0);
    for (const uint32_t bits : {1U, 0x7fffU, 0xffff0000U, kSign, ~kSign}) add(bits);
    for (const Instruction& each : program_.code) {
      if (each.op == Op::kConstant) add(static_cast<uint32_t>(each.immediate));
    }
  }

  // The registers that a rehearsal of the loop leaves alone save a load for each use.
  void hold_constants() {
    x86::Assembler rehearsal = *code_;
    Writer copy = *this;
    copy.code_ = &rehearsal;
    for (int64_t i = loop.instructions.begin; i < loop.instructions.end; ++i)
      copy.write_instruction(i);
    int next = std::bit_width(copy.ever_taken_);
    for (int64_t i = loop.instructions.begin; i < loop.instructions.end; ++i) {
      for (const int64_t value : program_.code[i].used()) {
        if (program_.code[value].op != Op::kConstant || registers_[value] >= 0) continue;
        if (next == kRegisters) return;
        load({static_cast<uint8_t>(next)}, value);
        registers_[value] = next++;
      }
    }
  }

  // Of those that the loop does.
  void for_each_store(int64_t value, const auto& visit) const {
    for (int64_t i = value + 1; i < std::ssize(program_.code); ++i) {
      const Instruction& each = program_.code[i];
      if (moves_[i] && each.op == Op::kStore && each.operands[0] == value) visit(i);
    }
  }

  void list_values() {
    const auto list = [&](int64_t value) {
      if (std::ranges::count(loop.values, value) == 0) loop.values.push_back(value);
    };
    for (int64_t i = loop.instructions.begin; i < loop.instructions.end; ++i) {
      for (const int64_t operand : program_.code[i].used()) {
        if (!is_inside(operand) && program_.code[operand].op != Op::kConstant) list(operand);
      }
      if (reduces_pixels(program_.code[i].op) || is_written(i)) list(i);
      for_each_store(i, list);
    }
  }

  Address constant(uint32_t bits) const { return {.position = constants_.at(bits)}; }

  Address address_of(int64_t value) const {
    const Instruction& source = program_.code[value];
    if (source.op == Op::kConstant) return constant(static_cast<uint32_t>(source.immediate));
    const size_t number = std::ranges::find(loop.values, value) - loop.values.begin();
    const bool has_register = number < std::size(kPointers);
    if (!has_register) code_->load(kAnyPointer, kStrips, number * sizeof(float*));
    return {.base = has_register ? kPointers[number] : kAnyPointer,
            .index = program_.repeats(source) ? kInTable : kInStrip,
            .element_bytes = moves_[value] ? 2U : 4U};
  }

  void load(Vector to, int64_t value) {
    code_->vector(moves_[value] ? x86::kLoadHalfWords : x86::kLoad, to, kNone, address_of(value));
    if (moves_[value]) code_->shift_left(to, to, 16);
  }

  // The upper halves become the nearest bfloat16.
  void round(Vector result, Vector a, int64_t value) {
    x86::Assembler& code = *code_;
    code.shift_right(result, a, 16);
    code.vector(x86::kAnd, result, result, constant(1));
    code.vector(x86::kAddWords, result, result, constant(0x7fff));
    code.vector(x86::kAddWords, result, result, a);
    if (!has_long_nans_[value]) return;
    code.compare(a, a, x86::kUnordered);
    code.set_all_bits(result);
  }

  void store_narrow(int64_t store, int64_t value, Vector result) {
    const Vector narrow = take();
    const bool is_rounded = program_.code[value].op == Op::kToBFloat16;
    if (!is_rounded) round(narrow, result, value);
    code_->shift_right(narrow, is_rounded ? result : narrow, 16);
    code_->store_half_words(address_of(store), narrow);
    taken_ &= ~(1U << narrow.number);
  }

  Vector take() {
    const int number = std::countr_one(taken_);
    ever_taken_ |= taken_ |= 1U << number;
    return {static_cast<uint8_t>(number)};
  }

  // Most values from outside the loop are loaded for each of their uses. A strip may have gone to
  // another value by the last of them, but is written only after that.
  void write_instruction(int64_t index) {
    const Instruction& each = program_.code[index];
    unsigned done = 0;
    Vector operands[kMaxOperands] = {};
    for (size_t i = 0; i < each.used().size(); ++i) {
      const int64_t value = each.operands[i];
      const bool is_loaded = registers_[value] < 0;
      operands[i] = is_loaded ? take() : Vector{static_cast<uint8_t>(registers_[value])};
      if (is_loaded) load(operands[i], value);
      if (is_loaded || last_uses_[value] == index) done |= 1U << operands[i].number;
    }
    const Vector result = take();
    registers_[index] = result.number;
    if (reduces_pixels(each.op)) load(result, index);
    write_arithmetic(each, result, operands);
    if (reduces_pixels(each.op) || is_written(index)) {
      code_->vector(x86::kStore, result, kNone, address_of(index));
    }
    taken_ &= ~done;
    for_each_store(index, [&](int64_t store) { store_narrow(store, index, result); });
    if (last_uses_[index] <= index) taken_ &= ~(1U << result.number);
  }

  void write_arithmetic(const Instruction& each, Vector result,
                        const Vector (&operands)[kMaxOperands]) {
    x86::Assembler& code = *code_;
    const auto [a, b, c, d] = operands;
    const auto choose = [&](x86::Predicate predicate) {
      code.compare(operands[0], operands[1], predicate);
      code.select(result, operands[2], operands[3]);
    };
    switch (each.op) {
      case Op::kAdd: return code.vector(x86::kAdd, result, a, b);
      case Op::kSubtract: return code.vector(x86::kSubtract, result, a, b);
      case Op::kMultiply: return code.vector(x86::kMultiply, result, a, b);
      case Op::kDivide: return code.vector(x86::kDivide, result, a, b);
      case Op::kSqrt: return code.vector(x86::kSqrt, result, kNone, a);
      case Op::kAbs: return code.vector(x86::kAnd, result, a, constant(~kSign));
      case Op::kSumPixels: return code.vector(x86::kAddProduct, result, a, b);
      case Op::kMaxPixels: {
        const Vector before = take();
        code.vector(x86::kLoad, before, kNone, result);
        write_extremum(Op::kMax, result, a, before, std::nullopt);
        taken_ &= ~(1U << before.number);
        return;
      }
      case Op::kIfGreater: return choose(x86::kGreater);
      case Op::kIfAtLeast: return choose(x86::kAtLeast);
      case Op::kIfEqual: return choose(x86::kEqual);
      case Op::kMultiplyAdd:
        code.vector(x86::kLoad, result, kNone, c);
        return code.vector(x86::kAddProduct, result, a, b);
      case Op::kScaleShift:
        code.vector(x86::kSubtract, kScratch, a, b);
        code.vector(x86::kLoad, result, kNone, d);
        return code.vector(x86::kAddProduct, result, kScratch, c);
      case Op::kMax:
      case Op::kMin: return write_extremum(each.op, result, a, b, number_of(each.operands[1]));
      case Op::kRound: return code.vector(x86::kRound, result, kNone, a);
      default:  // to bfloat16
        round(result, a, each.operands[0]);
        code.vector(x86::kAnd, result, result, constant(0xffff0000U));
    }
  }

  // The instruction gives a if either operand is NaN, and also if they are zeros of two signs.
  void write_extremum(Op op, Vector result, Vector a, Vector b, std::optional<float> known_b) {
    x86::Assembler& code = *code_;
    const bool is_max = op == Op::kMax;
    const x86::Opcode join_signs = is_max ? x86::kAnd : x86::kOr;
    const Address sign = constant(is_max ? ~kSign : kSign);
    code.vector(is_max ? x86::kMax : x86::kMin, result, b, a);
    if (known_b) {
      const bool wins_ties = *known_b == 0 && std::signbit(*known_b) != is_max;
      if (wins_ties) code.vector(join_signs, result, result, sign);
      return;
    }
    code.vector(is_max ? x86::kOr : x86::kAnd, kScratch, b, sign);
    code.vector(join_signs, result, result, kScratch);
    code.compare(b, b, x86::kUnordered);
    code.select(result, b, result);
  }

  // There is none unless the value is a constant other than NaN.
  std::optional<float> number_of(int64_t value) const {
    const Instruction& source = program_.code[value];
    if (source.op != Op::kConstant || is_nan(source)) return std::nullopt;
    return std::bit_cast<float>(static_cast<uint32_t>(source.immediate));
  }

  const Program& program_;
  const std::vector<bool>& moves_;
  std::vector<int64_t> last_uses_;  // but for the stores among those
  std::vector<bool> has_long_nans_;
  x86::Assembler* code_ = nullptr;
  std::map<uint32_t, int> constants_;  // their positions
  std::vector<int> registers_;         // of the values inside the loop, and of some constants
  unsigned taken_ = 0;
  unsigned ever_taken_ = 0;
};

// No page is ever writable and executable at once.
char* as_executable(const std::vector<uint8_t>& bytes) {
  void* memory =
      mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  std::memcpy(memory, bytes.data(), bytes.size());
  if (mprotect(memory, bytes.size(), PROT_READ | PROT_EXEC) == 0) return static_cast<char*>(memory);
  munmap(memory, bytes.size());
  return nullptr;
}

std::optional<Loops> compiled(const Program& program, std::vector<bool> moves, bool has_avx512) {
  x86::Assembler code(has_avx512);
  std::vector<Loop> loops;
  std::vector<int> entries;
  for (int64_t next = 0; next < std::ssize(program.code);) {
    if (!is_short(program.code[next++].op)) continue;
    Writer writer(program, moves, next - 1);
    entries.push_back(writer.write(code));
    next = loops.emplace_back(std::move(writer.loop)).instructions.end;
  }
  char* const memory = loops.empty() ? nullptr : as_executable(code.bytes);
  if (!memory) return std::nullopt;
  for (size_t i = 0; i < loops.size(); ++i) {
    loops[i].run = reinterpret_cast<decltype(Loop::run)>(memory + entries[i]);
  }
  return Loops{std::move(loops), std::move(moves)};
}

std::unique_ptr<CompiledLoops> compiled(const Program& program, bool has_avx512) {
  const std::vector<bool> moves = find_moves(program);
  const auto on_copies = compiled(program, std::vector<bool>(moves.size()), has_avx512);
  const bool differs = std::ranges::count(moves, true) > 0;
  const auto in_place = differs ? compiled(program, moves, has_avx512) : on_copies;
  if (!on_copies || !in_place) return nullptr;
  return std::make_unique<CompiledLoops>(CompiledLoops{*on_copies, *in_place});
}

// All that the code depends on.
void write_key(const Program& program, bool has_avx512, std::u32string& key) {
  const auto add = [&](auto number) { key.push_back(static_cast<char32_t>(number)); };
  key.assign(1, has_avx512);
  for (const Instruction& each : program.code) {
    add(each.op);
    add(each.immediate);
    if (each.op == Op::kLoad || each.op == Op::kStore) {
      const Array& array = program.arrays[each.immediate];
      add(4 * static_cast<int>(array.type) + 2 * (array.pixel_pitch != 0) + array.channel_pitch);
    }
    std::ranges::for_each(each.used(), add);
  }
}

}  // namespace

const CompiledLoops* loops_of(const Program& program) {
  // They are never destroyed, since XLA's threads outlive this library's destructors.
  static auto* const known = new std::map<std::u32string, std::unique_ptr<CompiledLoops>>;
  static auto* const mutex = new std::mutex;
  if (!current_isa().runs_loops()) return nullptr;
  const bool has_avx512 = current_isa().kernels->vector_bytes == 64;
  thread_local std::u32string key;
  thread_local Recent<std::u32string, const CompiledLoops*> own;  // which needs no lock
  write_key(program, has_avx512, key);
  return own.get(key, [&]() -> const CompiledLoops* {
    const std::scoped_lock lock(*mutex);
    if (const auto found = known->find(key); found != known->end()) return found->second.get();
    if (known->size() >= kMaxPrograms) return nullptr;
    return known->emplace(key, compiled(program, has_avx512)).first->second.get();
  });
}

}  // namespace jaxconv::cpu
