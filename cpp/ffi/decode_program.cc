#include "ffi/decode_program.h"

#include <algorithm>

#include "core/names.h"
#include "ffi/decode_pooling.h"

namespace jaxconv {
namespace {

constexpr size_t kWords = 2 + kMaxOperands;

bool fills(ffi::AnyBuffer buffer, Extents domain) {
  auto left = static_cast<int64_t>(buffer.element_count());
  for (const int64_t size : domain) left = left % size == 0 ? left / size : 0;
  return left == 1;
}

Array array_of(ffi::AnyBuffer buffer, Extents domain) {
  const Extents shape = fills(buffer, domain) ? domain : shape_of(buffer);
  require(shape.size() == 3, "a program's arrays must fill its domain, or have three axes");
  int64_t pitches[3] = {};
  int64_t pitch = 1;
  for (int i = 2; i >= 0; pitch *= shape[i--]) {
    require(shape[i] == domain[i] || shape[i] == 1,
            "a program's arrays must broadcast to its domain");
    pitches[i] = shape[i] == domain[i] ? pitch : 0;
  }
  return {buffer.untyped_data(), element_of(buffer), pitches[0], pitches[1], pitches[2]};
}

void check_array(const Instruction& instruction, const Program& program) {
  const auto index = static_cast<size_t>(instruction.immediate);
  require(index < program.arrays.size(), "an instruction names an array that does not exist");
  const Array& array = program.arrays[index];
  const bool is_float32 = array.type == Element::kFloat32;
  if (instruction.op == Op::kLoad) {
    return require(array.is_dense() || is_float32, "an operand that broadcasts must be float32");
  }
  const bool has_pixels = array.pixel_pitch != 0;
  const bool has_channels = array.channel_pitch != 0;
  bool fits = array.is_dense() && array.type != Element::kInt32;
  if (reduces_pixels(instruction.op)) fits = is_float32 && has_channels;
  if (instruction.op == Op::kSumChannels) {
    fits = is_float32 && has_pixels && (!has_channels || program.channels == 1);
  }
  require(instruction.immediate >= program.operands && array.sample_pitch != 0 && fits,
          "a store or a sum must go to a result of its shape and type");
}

void check_operands(const Instruction& instruction, const Program& program) {
  for (int i = 0; i < kMaxOperands; ++i) {
    const auto operand = static_cast<size_t>(instruction.operands[i]);
    if (i >= kOps[static_cast<int>(instruction.op)].operands) {
      require(operand == 0, "an instruction has too many operands");
      continue;
    }
    require(operand < program.code.size(), "an operand must be an earlier instruction");
    const Op source = program.code[operand].op;
    require(source < Op::kStore || source >= Op::kAdd, "an operand must have a value");
  }
}

Program decode(const Frame& frame, size_t first_operand) {
  const Extents domain = frame.per_axis("domain");
  require(domain.size() == 3 && std::ranges::min(domain) > 0, "the domain must have three sizes");
  Program program{domain[0], domain[1], domain[2]};
  for (size_t i = first_operand; i < frame.operands.size(); ++i) {
    program.arrays.push_back(array_of(frame.operand(i), domain));
  }
  program.operands = std::ssize(program.arrays);
  for (size_t i = 0; i < frame.results.size(); ++i) {
    program.arrays.push_back(array_of(frame.result(i), domain));
  }
  require(std::ranges::any_of(
              program.arrays,
              [](const Array& each) { return each.is_dense() && each.sample_pitch != 0; }),
          "one of a program's arrays must fill its domain");

  const Extents words = frame.per_axis("code");
  require(words.size() % kWords == 0, "the code must have six numbers for each instruction");
  program.code.reserve(words.size() / kWords);
  for (auto word = words.begin(); word != words.end(); word += kWords) {
    require(word[0] >= 0 && word[0] < kOpCount, "an instruction is unknown");
    const Instruction each{static_cast<Op>(word[0]), word[1], {word[2], word[3], word[4], word[5]}};
    check_operands(each, program);
    if (each.op >= Op::kLoad && each.op < Op::kAdd) check_array(each, program);
    require((each.op != Op::kActivate && each.op != Op::kPullBack) ||
                static_cast<size_t>(each.immediate) < std::size(kActivationNames),
            "an activation is unknown");
    program.code.push_back(each);
  }
  return program;
}

}  // namespace

Element element_of(ffi::AnyBuffer buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Element::kFloat32;
    case ffi::BF16: return Element::kBFloat16;
    case ffi::F16: return Element::kFloat16;
    case ffi::S32: return Element::kInt32;
    case ffi::S8: return Element::kInt8;
    case ffi::U8:
    case ffi::PRED: return Element::kUInt8;
    default: throw std::invalid_argument("a program's array has a type that it cannot read");
  }
}

Program decode_program(const Frame& frame) { return decode(frame, 0); }

Program decode_tail_program(const Frame& frame, size_t first_operand, const Problem& problem) {
  const Extents domain = frame.per_axis("domain");
  const int64_t channels = problem.result_channels();
  const int64_t pixels = problem.replicas * problem.result_size() / std::max<int64_t>(channels, 1);
  require(!problem.channels_first && pixels > 0,
          "a tail needs the channels last, and a result that is not empty");
  require(domain.size() == 3 && domain[0] > 0 && domain[2] == channels && pixels % domain[0] == 0 &&
              pixels / domain[0] == domain[1],
          "the domain must be that of the pass's result");
  require(domain[0] % problem.replicas == 0, "each replica must have samples of its own");
  return decode(frame, first_operand);
}

FusedMaxPool decode_fused_max_pool_gradient(const Frame& frame) {
  const Problem problem = decode_windows(frame, true);
  FusedMaxPool job{max_pool_of(frame, problem), decode_tail_program(frame, 2, problem)};
  require(job.head.samples % job.tail.samples == 0, "the domain's samples must be whole images");
  return job;
}

}  // namespace jaxconv
