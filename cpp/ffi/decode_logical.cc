#include "ffi/decode_logical.h"

#include "core/request.h"

namespace jaxconv {
namespace {

BooleanFunction function_named(std::string_view name) {
  if (name == "not") return {0, 1, 0, 1};
  if (name == "and") return {1, 0, 0, 0};
  if (name == "or") return {1, 1, 1, 0};
  require(name == "xor", "the function must be not, and, or or xor");
  return {0, 1, 1, 0};
}

}  // namespace

Logical decode_logical(const Frame& frame) {
  const auto name = frame.get<std::string_view>("function");
  const BooleanFunction function = function_named(name);
  const size_t operands = frame.operands.size();
  require(operands == (name == "not" ? 1 : 2), "not takes one operand, and the others two");
  require(frame.results.size() == 1, "there must be one result");
  const ffi::AnyBuffer a = frame.operand(0);
  const ffi::AnyBuffer b = frame.operand(operands - 1);
  const ffi::AnyBuffer result = frame.result(0);
  const auto shape = result.dimensions();
  for (const ffi::AnyBuffer& mask : {a, b, result}) {
    require(mask.element_type() == ffi::PRED, "masks must be of type bool");
    require(mask.dimensions().size() == shape.size(), "masks must have the result's rank");
    for (size_t i = 0; i < shape.size(); ++i) {
      require(mask.dimensions()[i] == 1 || mask.dimensions()[i] == shape[i],
              "masks must broadcast to the result's shape");
    }
  }

  Logical job{.function = function,
              .a = static_cast<const uint8_t*>(a.untyped_data()),
              .b = static_cast<const uint8_t*>(b.untyped_data()),
              .result = static_cast<uint8_t*>(result.untyped_data()),
              .size = static_cast<int64_t>(result.element_count())};
  int64_t a_pitch = 1;
  int64_t b_pitch = 1;
  for (size_t i = shape.size(); i-- > 0 && job.size > 0;) {
    if (shape[i] == 1) continue;
    const Logical::Axis axis{shape[i], a.dimensions()[i] == 1 ? 0 : a_pitch,
                             b.dimensions()[i] == 1 ? 0 : b_pitch};
    a_pitch *= a.dimensions()[i];
    b_pitch *= b.dimensions()[i];
    Logical::Axis* inner = job.rank > 0 ? &job.axes[job.rank - 1] : nullptr;
    if (inner && axis.a_stride == inner->a_stride * inner->extent &&
        axis.b_stride == inner->b_stride * inner->extent) {
      inner->extent *= axis.extent;
    } else {
      require(job.rank < Logical::kMaxAxes,
              "masks must alternate in broadcasting at most 32 times");
      job.axes[job.rank++] = axis;
    }
  }
  return job;
}

}  // namespace jaxconv
