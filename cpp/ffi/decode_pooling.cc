#include "ffi/decode_pooling.h"

#include <algorithm>
#include <vector>

namespace jaxconv {

Problem decode_windows(const Frame& frame, bool is_gradient) {
  const ffi::AnyBuffer x = frame.operand(0);
  const ffi::AnyBuffer y = is_gradient ? frame.operand(1) : frame.result(0);
  const Extents window = frame.per_axis("window");
  require(!shape_of(x).empty() && x.element_count() > 0 && y.element_count() > 0,
          "x and y must not be empty");
  require(window.size() <= kTunedRank, "the window must have at most 3 axes");
  require(y.element_type() == x.element_type(), "x and y must have the same type");
  require(accumulator_of(type_of(x)) == DType::kFloat32, "x must be float32, bfloat16 or float16");
  const int64_t channels = shape_of(x).back();
  std::vector<int64_t> w(window.begin(), window.end());
  w.insert(w.end(), {1, channels});
  const Extents stride = frame.per_axis("stride");
  require(stride.size() == window.size(), "stride must have one entry per axis of the window");
  const Problem problem = checked_problem({.pass = is_gradient ? Pass::kDgrad : Pass::kFprop,
                                           .type = type_of(x),
                                           .x = shape_of(x),
                                           .w = w,
                                           .y = shape_of(y),
                                           .stride = stride,
                                           .dilation = frame.per_axis("dilation"),
                                           .pad = frame.per_axis("pad"),
                                           .groups = channels});
  require(problem.taps() <= kMaxExtent, "the window must have fewer than 2^31 pixels");
  const ffi::AnyBuffer result = frame.result(0);
  require(!is_gradient || (result.element_type() == x.element_type() &&
                           std::ranges::equal(shape_of(result), shape_of(x))),
          "an array must have the shape and the type of x");
  return problem;
}

MaxPool max_pool_of(const Frame& frame, const Problem& windows) {
  return {.type = windows.type,
          .samples = windows.batch,
          .channels = windows.groups,
          .axes = {windows.axes[0], windows.axes[1], windows.axes[2]},
          .x = frame.operand(0).untyped_data(),
          .dy = windows.pass == Pass::kDgrad ? frame.operand(1).untyped_data() : nullptr,
          .result = frame.result(0).untyped_data()};
}

MaxPool decode_max_pool(const Frame& frame, bool is_gradient) {
  const Problem problem = decode_windows(frame, is_gradient);
  require(frame.operands.size() == size_t{1} + is_gradient && frame.results.size() == 1,
          "there are more operands or results than the attributes call for");
  return max_pool_of(frame, problem);
}

}  // namespace jaxconv
