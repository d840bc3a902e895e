#include "ffi/decode.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/names.h"
#include "ffi/table.h"

namespace jaxconv {
namespace {

bool is_int32(double value) { return std::trunc(value) == value && std::abs(value) <= INT32_MAX; }

std::vector<int64_t> with_channels_last(Extents shape, size_t rank) {
  require(shape.size() > rank, "x and y must have the spatial axes and a channel axis");
  std::vector<int64_t> moved(shape.begin(), shape.end());
  const auto pixels = moved.end() - static_cast<std::ptrdiff_t>(rank);
  std::rotate(pixels - 1, pixels, moved.end());
  return moved;
}

std::vector<int64_t> with_channels_exchanged(Extents shape) {
  require(shape.size() >= 2, "w must have two channel axes");
  std::vector<int64_t> exchanged(shape.begin(), shape.end());
  std::swap(exchanged.rbegin()[0], exchanged.rbegin()[1]);
  return exchanged;
}

std::vector<int64_t> with_taps_first(Extents shape) {
  require(shape.size() >= 2, "w must have two channel axes");
  std::vector<int64_t> moved(shape.begin(), shape.end());
  std::ranges::rotate(moved, moved.begin() + 2);
  return moved;
}

// The shape of x, with the frames that lie apart.
std::vector<int64_t> with_front(ffi::AnyBuffer x, ffi::AnyBuffer front) {
  const Extents rest = shape_of(x);
  std::vector<int64_t> shape(shape_of(front).begin(), shape_of(front).end());
  require(rest.size() == 5 && shape.size() == 5 && type_of(front) == type_of(x) &&
              shape[0] == rest[0] && std::ranges::equal(shape_of(front).last(3), rest.last(3)),
          "the front must be frames of x, which must have a batch and three spatial axes");
  shape[1] += rest[1];
  return shape;
}

bool meets_zeros(const Axis& axis) {
  const bool overhangs = (axis.output - 1) * axis.stride + axis.reach() - axis.pad >= axis.input;
  return axis.border == Border::kZeros && (axis.pad > 0 || overhangs);
}

void add_fill(Fill fill, ffi::AnyBuffer value, Call& call) {
  const Problem& problem = call.problem;
  require(
      problem.type == DType::kInt8 && value.element_type() == ffi::S8 && value.element_count() == 1,
      "a fill must be one int8, for operands of 8 bits");
  require(!problem.empty() && std::ranges::none_of(problem.axes, meets_zeros),
          "with a fill, no array may be empty, and no axis may be padded with zeros");
  require(!fill.is_unsigned || !problem.pads_with_zeros(), "x in uint8 needs a constant border");
  require(!fill.is_subtracted || (!problem.transposed_filter && call.epilogue.alpha == 1),
          "a zero point needs a plain filter, and no alpha");
  fill.value = value.untyped_data();
  call.fill = fill;
}

void add(const Addend& addend, ffi::AnyBuffer buffer, const Frame& frame, Call& call) {
  const Problem& problem = call.problem;
  Epilogue& epilogue = call.epilogue;
  const auto check = [&](bool holds, const char* expectation) {
    if (!holds) throw std::invalid_argument(std::string(addend.name) + " must " + expectation);
  };
  const void*& slot = addend.multiplies    ? epilogue.scale
                      : addend.per_channel ? epilogue.bias
                                           : epilogue.c;
  check(!slot, "not come with another addend of its shape");
  check(!addend.multiplies || problem.type != DType::kInt8, "not be given with int8 operands");
  slot = buffer.untyped_data();
  if (addend.per_channel) {
    check(problem.pass != Pass::kWgrad, "not be given to wgrad");
    check(type_of(buffer) == accumulator_of(problem.type), "have the accumulator's type");
    check(
        buffer.element_count() == static_cast<size_t>(problem.replicas * problem.result_channels()),
        "have one element per replica and result channel");
    return;
  }
  check(type_of(buffer) == epilogue.type &&
            std::ranges::equal(shape_of(buffer), shape_of(frame.result(0))),
        "have the result's shape and type");
  epilogue.beta = addend.factor.empty() ? 1 : frame.get<double>(addend.factor);
}

void decode_epilogue(Call& call, const Frame& frame, const Options& options, Names activations) {
  const Problem& problem = call.problem;
  Epilogue& epilogue = call.epilogue;
  const ffi::AnyBuffer result = frame.result(0);
  const auto activation = frame.get<std::string_view>("activation");
  epilogue = {.result = result.untyped_data(),
              .alpha = frame.get<double>("alpha"),
              .activation = named<Activation>("activation", activation, activations),
              .type = type_of(result)};

  size_t count = 2;
  for (std::string_view names = options.addends; !names.empty(); ++count) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const Addend* addend = std::ranges::find(kAddends, name, &Addend::name);
    require(addend != std::end(kAddends), "an addend's name is unknown");
    add(*addend, frame.operand(count), frame, call);
  }
  require(frame.operands.size() == count + options.other_operands &&
              options.other_operands < frame.operands.size(),
          "there are more operands than the attributes name");

  const DType accumulator = accumulator_of(problem.type);
  const bool is_for_a_tail = options.has_tail && epilogue.type == DType::kFloat32 && !epilogue.c;
  if (accumulator == DType::kInt32) {
    require(epilogue.type == accumulator || is_for_a_tail,
            "the result of int8 operands must be int32");
    require(is_int32(epilogue.alpha) && is_int32(epilogue.beta),
            "alpha and beta must be 32-bit integers for int8 operands");
    require(epilogue.activation == Activation::kNone || epilogue.activation == Activation::kRelu,
            "relu is the only activation for int8 operands");
  }
  require(epilogue.type == accumulator || epilogue.type == problem.type ||
              (is_for_a_tail && problem.type == DType::kInt8),
          "the result must have the operands' type or the accumulator's");
  require(problem.pass != Pass::kWgrad || epilogue.activation == Activation::kNone,
          "wgrad takes no activation");
}

}  // namespace

Options options_of(const Frame& frame) {
  return {.addends = frame.get<std::string_view>("addends"),
          .insists = frame.get<bool>("insists"),
          .extension = frame.per_axis("extension"),
          .borders = frame.per_axis("borders"),
          .channels_first = frame.get<bool>("channels_first"),
          .transposed_filter = frame.get<bool>("transposed_filter")};
}

DecodedCall decode(Pass pass, const Frame& frame, const Options& options, Names activations) {
  const ffi::AnyBuffer a = frame.operand(0);
  const ffi::AnyBuffer b = frame.operand(1);
  const ffi::AnyBuffer result = frame.result(0);
  const bool has_fill = options.extra == Extra::kFill || options.extra == Extra::kZeroPoint;
  const bool is_unsigned = has_fill && a.element_type() == ffi::U8;
  require((is_unsigned ? DType::kInt8 : type_of(a)) == type_of(b),
          "the first two operands must have the same type");
  const ffi::AnyBuffer dy = pass == Pass::kDgrad ? a : b;
  Request request = with_geometry({.pass = pass,
                                   .type = type_of(b),
                                   .x = shape_of(pass == Pass::kDgrad ? result : a),
                                   .w = shape_of(pass == Pass::kWgrad ? result : b),
                                   .y = shape_of(pass == Pass::kFprop ? result : dy)},
                                  frame);
  request.extension = options.extension;
  request.borders = options.borders;
  request.channels_first = options.channels_first;
  std::vector<int64_t> x;
  std::vector<int64_t> y;
  Front front;
  const size_t extra = frame.operands.size() - options.other_operands;
  if (options.extra == Extra::kFront) {
    const ffi::AnyBuffer frames = frame.operand(extra);
    require(request.stride.size() == 3 && request.w.size() == 5 && !request.channels_first,
            "a front needs three spatial axes, one filter, and the channels last");
    request.x = x = with_front(a, frames);
    front = {frames.untyped_data(), shape_of(frames)[1]};
  } else if (request.channels_first) {
    request.x = x = with_channels_last(request.x, request.stride.size());
    request.y = y = with_channels_last(request.y, request.stride.size());
  }
  request.transposed_filter = options.transposed_filter;
  std::vector<int64_t> w;
  request.taps_last = options.taps_last;
  if (request.taps_last) request.w = w = with_taps_first(request.w);
  if (request.transposed_filter) request.w = w = with_channels_exchanged(request.w);
  const auto algorithm = frame.get<std::string_view>("algorithm");
  Call call{checked_problem(request), a.untyped_data(), b.untyped_data(), {}};
  require(options.extra != Extra::kFront || !call.problem.empty(),
          "a pass with a front must not be empty");
  call.front = front;
  decode_epilogue(call, frame, options, activations);
  if (has_fill) {
    add_fill({.is_unsigned = is_unsigned, .is_subtracted = options.extra == Extra::kZeroPoint},
             frame.operand(extra), call);
  }
  return {call, algorithm, options.insists};
}

Call decode_preparation(const Frame& frame) {
  const ffi::AnyBuffer w = frame.operand(0);
  const Pass pass = named<Pass>("pass", frame.get<std::string_view>("pass"), kPassNames);
  const Problem problem = checked_problem(with_whole_geometry({.pass = pass,
                                                               .type = type_of(w),
                                                               .x = frame.per_axis("x"),
                                                               .w = shape_of(w),
                                                               .y = frame.per_axis("y"),
                                                               .is_prepared = true},
                                                              frame));
  require(pass != Pass::kWgrad && problem.replicas == 1 && !problem.empty(),
          "only one filter of fprop or dgrad can be prepared, and no array may be empty");
  return {problem, nullptr, w.untyped_data(), {}};
}

}  // namespace jaxconv
