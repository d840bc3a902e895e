#include "ffi/decode_operations.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "core/names.h"

namespace jaxconv {
namespace {

int64_t product(Extents extents) {
  return std::reduce(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

DType float_type_of(ffi::AnyBuffer buffer) {
  const DType type = type_of(buffer);
  require(accumulator_of(type) == DType::kFloat32, "x must be float32, bfloat16 or float16");
  return type;
}

Activations activations_of(ffi::AnyBuffer x) {
  const Extents shape = shape_of(x);
  require(shape.size() >= 2 && x.element_count() > 0, "x must have pixels and channels");
  return {x.untyped_data(), float_type_of(x), product(shape.first(shape.size() - 2)),
          shape[shape.size() - 2], shape.back()};
}

void* like(ffi::AnyBuffer x, ffi::AnyBuffer buffer) {
  require(buffer.element_type() == x.element_type() &&
              std::ranges::equal(shape_of(buffer), shape_of(x)),
          "an array must have the shape and the type of x");
  return buffer.untyped_data();
}

float* floats(ffi::AnyBuffer buffer, int64_t count) {
  require(buffer.element_type() == ffi::F32 && buffer.element_count() == static_cast<size_t>(count),
          "moments and coefficients must be float32, for each sample and channel or pixel");
  return static_cast<float*>(buffer.untyped_data());
}

void require_counts(const Frame& frame, size_t operands, size_t results) {
  require(frame.operands.size() == operands && frame.results.size() == results,
          "there are more operands or results than the attributes call for");
}

float* coefficients_in(ffi::AnyBuffer buffer, const Activations& x) {
  return floats(buffer, x.samples * kCoefficients * x.channels);
}

float* row_coefficients_in(ffi::AnyBuffer buffer, const Activations& x) {
  return floats(buffer, x.samples * kRowCoefficients * x.pixels);
}

// Leaves `next` at the first operand that it did not take.
Affine affine_of(const Frame& frame, size_t& next) {
  const ffi::AnyBuffer first = frame.operand(next++);
  const Activations x = activations_of(first);
  return {
      .x = x,
      .coefficients = coefficients_in(frame.operand(next++), x),
      .row_coefficients =
          frame.get<bool>("has_rows") ? row_coefficients_in(frame.operand(next++), x) : nullptr,
      .residual = frame.get<bool>("has_residual") ? like(first, frame.operand(next++)) : nullptr,
      .activation = named<Activation>("activation", frame.get<std::string_view>("activation"),
                                      kActivationNames)};
}

}  // namespace

Moments decode_moments(const Frame& frame) {
  const Activations x = activations_of(frame.operand(0));
  const bool by_row = frame.get<bool>("by_row");
  float* result = floats(frame.result(0), x.samples * 2 * (by_row ? x.pixels : x.channels));
  require_counts(frame, 1, 1);
  return {x, by_row, result};
}

std::pair<Affine, void*> decode_affine(const Frame& frame) {
  size_t operands = 0;
  const Affine affine = affine_of(frame, operands);
  void* y = like(frame.operand(0), frame.result(0));
  require_counts(frame, operands, 1);
  return {affine, y};
}

std::pair<Affine, AffineGradient> decode_affine_gradient(const Frame& frame) {
  size_t operands = 0;
  size_t results = 0;
  const Affine affine = affine_of(frame, operands);
  const ffi::AnyBuffer x = frame.operand(0);
  AffineGradient gradient{like(x, frame.operand(operands++)), nullptr,
                          coefficients_in(frame.result(results++), affine.x), nullptr};
  if (affine.row_coefficients) {
    gradient.row_coefficients = row_coefficients_in(frame.result(results++), affine.x);
  }
  if (frame.get<bool>("gives_dz")) gradient.dz = like(x, frame.result(results++));
  require_counts(frame, operands, results);
  return {affine, gradient};
}

// It has the geometry of a depthwise convolution, so the same checks serve.
MaxPool decode_max_pool(const Frame& frame, bool is_gradient) {
  const ffi::AnyBuffer x = frame.operand(0);
  const ffi::AnyBuffer y = is_gradient ? frame.operand(1) : frame.result(0);
  const Extents window = frame.per_axis("window");
  require(!shape_of(x).empty() && x.element_count() > 0 && y.element_count() > 0,
          "x and y must not be empty");
  require(window.size() <= kTunedRank, "the window must have at most 3 axes");
  require(y.element_type() == x.element_type(), "x and y must have the same type");
  const int64_t channels = shape_of(x).back();
  std::vector<int64_t> w(window.begin(), window.end());
  w.insert(w.end(), {1, channels});
  const Extents stride = frame.per_axis("stride");
  require(stride.size() == window.size(), "stride must have one entry per axis of the window");
  const Problem problem = checked_problem({.pass = Pass::kFprop,
                                           .type = float_type_of(x),
                                           .x = shape_of(x),
                                           .w = w,
                                           .y = shape_of(y),
                                           .stride = stride,
                                           .dilation = frame.per_axis("dilation"),
                                           .pad = frame.per_axis("pad"),
                                           .groups = channels});
  require(problem.taps() <= kMaxExtent, "the window must have fewer than 2^31 pixels");
  require_counts(frame, 1 + is_gradient, 1);
  return {.type = problem.type,
          .samples = problem.batch,
          .channels = channels,
          .axes = {problem.axes[0], problem.axes[1], problem.axes[2]},
          .x = x.untyped_data(),
          .dy = is_gradient ? y.untyped_data() : nullptr,
          .result = is_gradient ? like(x, frame.result(0)) : y.untyped_data()};
}

}  // namespace jaxconv
