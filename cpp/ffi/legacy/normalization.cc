#include "ffi/legacy/normalization.h"

#include <algorithm>
#include <bit>

#include "core/names.h"
#include "ffi/decode_program.h"

namespace jaxconv {
namespace {

// Each method that adds an instruction returns its number.
class Builder {
 public:
  Builder(ffi::AnyBuffer x, int64_t pixels, int64_t channels) : x_(x) {
    require(accumulator_of(type_of(x)) == DType::kFloat32,
            "x must be float32, bfloat16 or float16");
    program = {static_cast<int64_t>(x.element_count()) / pixels / channels, pixels, channels};
  }

  static Builder of(ffi::AnyBuffer x) {
    const Extents shape = shape_of(x);
    require(shape.size() >= 2 && x.element_count() > 0, "x must have pixels and channels");
    return {x, shape[shape.size() - 2], shape.back()};
  }

  Array image(ffi::AnyBuffer buffer) const {
    require(buffer.element_type() == x_.element_type() &&
                std::ranges::equal(shape_of(buffer), shape_of(x_)),
            "an array must have the shape and the type of x");
    return {buffer.untyped_data(), element_of(buffer), program.pixels * program.channels,
            program.channels, 1};
  }

  // One of the `count` rows that each sample has.
  Array row(ffi::AnyBuffer buffer, int64_t index, int64_t count, bool by_pixel) const {
    const int64_t length = by_pixel ? program.pixels : program.channels;
    require(buffer.element_type() == ffi::F32 &&
                buffer.element_count() == static_cast<size_t>(program.samples * count * length),
            "moments and coefficients must be float32, for each sample and channel or pixel");
    return {buffer.typed_data<float>() + index * length, Element::kFloat32, count * length,
            by_pixel, !by_pixel};
  }

  int64_t operator()(Op op, int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) {
    return add({op, 0, {a, b, c, d}});
  }
  int64_t constant(float value) { return add({Op::kConstant, std::bit_cast<uint32_t>(value)}); }
  int64_t load(const Array& array) { return add({Op::kLoad, number(array)}); }
  void store(const Array& array, int64_t a) { add({Op::kStore, number(array), {a}}); }
  void sum(const Array& array, int64_t a, int64_t b) {
    add({array.channel_pitch == 0 ? Op::kSumChannels : Op::kSumPixels, number(array), {a, b}});
  }
  int64_t add(const Instruction& instruction) {
    program.code.push_back(instruction);
    return std::ssize(program.code) - 1;
  }

  Program program;

 private:
  int64_t number(const Array& array) {
    program.arrays.push_back(array);
    return std::ssize(program.arrays) - 1;
  }

  ffi::AnyBuffer x_;
};

void require_counts(const Frame& frame, size_t operands, size_t results) {
  require(frame.operands.size() == operands && frame.results.size() == results,
          "there are more operands or results than the attributes call for");
}

std::vector<Program> moments(Builder first, ffi::AnyBuffer x, ffi::AnyBuffer result, bool by_row) {
  Builder second = first;
  const Array sums = first.row(result, 0, 2, by_row);
  const auto count = static_cast<float>(by_row ? first.program.channels : first.program.pixels);
  const int64_t values = first.load(first.image(x));
  first.sum(sums, values, first.constant(1));
  const int64_t total = second.load(sums);
  const int64_t mean = second(Op::kDivide, total, second.constant(count));
  const int64_t distance = second(Op::kSubtract, second.load(second.image(x)), mean);
  second.sum(second.row(result, 1, 2, by_row), distance, distance);
  return {first.program, second.program};
}

// The instructions up to z, and the values that its gradient needs.
struct Preactivation {
  explicit Preactivation(const Frame& frame)
      : build(Builder::of(frame.operand(0))),
        has_rows(frame.get<bool>("has_rows")),
        activation(named<int64_t>("activation", frame.get<std::string_view>("activation"),
                                  kActivationNames)) {
    const auto coefficient = [&](int index) {
      return build.load(build.row(frame.operand(1), index, 3, false));
    };
    const auto of_row = [&](int index) {
      return has_rows ? build.load(build.row(frame.operand(2), index, 2, true))
                      : build.constant(static_cast<float>(index));
    };
    const int64_t x = build.load(build.image(frame.operand(0)));
    centred = build(Op::kSubtract, x, coefficient(0));
    centred = build(Op::kSubtract, centred, of_row(0));
    scale = coefficient(1);
    row_scale = of_row(1);
    both_scales = build(Op::kMultiply, scale, row_scale);
    z = build(Op::kMultiplyAdd, centred, both_scales, coefficient(2));
    operands = 2 + has_rows;
    if (frame.get<bool>("has_residual")) {
      z = build(Op::kAdd, z, build.load(build.image(frame.operand(operands++))));
    }
  }

  Builder build;
  bool has_rows;
  int64_t activation;
  int64_t centred;
  int64_t scale;
  int64_t row_scale;
  int64_t both_scales;
  int64_t z;
  size_t operands;  // that it has taken
};

}  // namespace

std::vector<Program> decode_moments(const Frame& frame) {
  require_counts(frame, 1, 1);
  const ffi::AnyBuffer x = frame.operand(0);
  return moments(Builder::of(x), x, frame.result(0), frame.get<bool>("by_row"));
}

std::vector<Program> decode_result_moments(const Frame& frame, const Problem& problem) {
  require(problem.pass == Pass::kFprop && problem.result_size() > 0 && !problem.channels_first,
          "moments need fprop with the channels last, and a result that is not empty");
  const ffi::AnyBuffer y = frame.result(0);
  return moments({y, problem.output_pixels() / problem.batch, problem.outputs()}, y,
                 frame.result(1), false);
}

std::vector<Program> decode_affine(const Frame& frame) {
  Preactivation affine(frame);
  require_counts(frame, affine.operands, 1);
  Builder& build = affine.build;
  build.store(build.image(frame.result(0)),
              build.add({Op::kActivate, affine.activation, {affine.z}}));
  return {build.program};
}

std::vector<Program> decode_affine_gradient(const Frame& frame) {
  Preactivation affine(frame);
  const bool gives_dz = frame.get<bool>("gives_dz");
  require_counts(frame, affine.operands + 1, 1 + affine.has_rows + gives_dz);
  Builder& build = affine.build;
  const int64_t dy = build.load(build.image(frame.operand(affine.operands)));
  const int64_t dz = build.add({Op::kPullBack, affine.activation, {affine.z, dy}});
  const int64_t of_centres = build(Op::kMultiply, affine.both_scales, build.constant(-1));
  const int64_t moment = build(Op::kMultiply, dz, affine.centred);
  build.sum(build.row(frame.result(0), 0, 3, false), dz, of_centres);
  build.sum(build.row(frame.result(0), 1, 3, false), moment, affine.row_scale);
  build.sum(build.row(frame.result(0), 2, 3, false), dz, build.constant(1));
  if (affine.has_rows) {
    build.sum(build.row(frame.result(1), 0, 2, true), dz, of_centres);
    build.sum(build.row(frame.result(1), 1, 2, true), moment, affine.scale);
  }
  if (gives_dz) build.store(build.image(frame.result(1 + affine.has_rows)), dz);
  return {build.program};
}

}  // namespace jaxconv
