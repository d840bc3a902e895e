#include "ffi/decode_tail.h"

#include <algorithm>
#include <cmath>

#include "core/names.h"

namespace jaxconv {
namespace {

// In the order in which they come, if they do.
constexpr std::pair<std::string_view, TailVector Tail::*> kVectors[] = {{"bias", &Tail::bias},
                                                                        {"centre", &Tail::centre},
                                                                        {"scale", &Tail::scale},
                                                                        {"shift", &Tail::shift}};
constexpr std::pair<std::string_view, const void* Tail::*> kImages[] = {
    {"addend", &Tail::addend}, {"input", &Tail::input}, {"gate", &Tail::gate}};

bool has(const Frame& frame, std::string_view name) {
  return frame.get<std::string_view>("tail_operands").find(name) != std::string_view::npos;
}

void* aligned(ffi::AnyBuffer buffer) {
  require(reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0,
          "arrays must be aligned to 16 bytes, as XLA's are");
  return buffer.untyped_data();
}

void* image_of(ffi::AnyBuffer buffer, ffi::AnyBuffer result) {
  require(buffer.element_type() == result.element_type() &&
              buffer.element_count() == result.element_count(),
          "a tail's images must have the result's size and type");
  return aligned(buffer);
}

TailVector vector_of(ffi::AnyBuffer buffer, const Problem& problem) {
  const auto size = static_cast<int64_t>(buffer.element_count());
  const int64_t channels = problem.result_channels();
  const bool is_float32 = type_of(buffer) == DType::kFloat32;
  require(is_float32 || type_of(buffer) == problem.type,
          "a tail's vectors must be float32 or have the result's type");
  require(size == channels || size == problem.replicas * channels,
          "a tail's vectors must have a value for each channel, or for each sample and channel");
  return {aligned(buffer), size == channels ? 0 : channels, is_float32};
}

}  // namespace

size_t count_tail_operands(const Frame& frame) {
  const auto is_given = [&](const auto& entry) { return has(frame, entry.first); };
  return std::ranges::count_if(kVectors, is_given) + std::ranges::count_if(kImages, is_given);
}

Tail decode_tail(const Frame& frame, Problem& problem) {
  problem = with_tail(problem, frame.get<int64_t>("sums"), frame.get<bool>("by_sample"));
  const ffi::AnyBuffer result = frame.result(0);
  require(type_of(result) == problem.type, "a tail's result must have the operands' type");

  Tail tail;
  size_t operands = 2;
  for (const auto& [name, member] : kVectors) {
    if (has(frame, name)) tail.*member = vector_of(frame.operand(operands++), problem);
  }
  require(!tail.bias.is_float32 || problem.type == DType::kFloat32,
          "a tail's bias must have the result's type");
  for (const auto& [name, member] : kImages) {
    if (has(frame, name)) tail.*member = image_of(frame.operand(operands++), result);
  }
  require(frame.operands.size() == operands, "there are more operands than the attributes name");

  tail.curve = named<Curve>("curve", frame.get<std::string_view>("curve"), kCurveNames);
  tail.a = static_cast<float>(frame.get<double>("a"));
  tail.b = static_cast<float>(frame.get<double>("b"));
  tail.c = static_cast<float>(frame.get<double>("c"));
  if (tail.curve == Curve::kRamp && std::isinf(tail.b)) tail.b = NAN;
  tail.masks = frame.get<bool>("masks");
  tail.pulls_back = frame.get<bool>("pulls_back");
  tail.adds_late = tail.addend && frame.get<bool>("adds_late");
  tail.rectifies = frame.get<bool>("rectifies");
  require(!tail.rectifies || has(frame, "input"), "a tail that rectifies needs an input");
  tail.roundings = static_cast<unsigned>(frame.get<int64_t>("roundings"));
  require(
      !tail.pulls_back || tail.curve == Curve::kNone || has(frame, "gate") || has(frame, "input"),
      "a curve's derivative needs a gate or an input");

  size_t results = 1;
  if (const auto step = frame.get<int64_t>("keeps_before"); step != 0) {
    require(step == static_cast<int>(Step::kAffine) || step == static_cast<int>(Step::kCurve),
            "a value can be kept only before the affine step or before the curve");
    tail.keeps_before = static_cast<Step>(step);
    tail.kept = image_of(frame.result(results++), result);
  }
  if (problem.tail_sums > 0) {
    const ffi::AnyBuffer sums = frame.result(results++);
    const int64_t count = problem.replicas * problem.tail_sums * problem.result_channels();
    require(type_of(sums) == DType::kFloat32 && sums.element_count() == static_cast<size_t>(count),
            "the sums must be float32, of shape [samples or 1, sums, channels]");
    tail.sums = static_cast<float*>(sums.untyped_data());
  }
  require(frame.results.size() == results + 1, "the last result must be the workspace");
  return tail;
}

}  // namespace jaxconv
