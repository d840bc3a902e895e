#include "ffi/decode_causal.h"

#include <algorithm>
#include <initializer_list>

#include "core/names.h"

namespace jaxconv {

Causal decode_causal(const Frame& frame, bool is_gradient) {
  const bool has_ids = frame.get<bool>("has_ids");
  require(frame.operands.size() == size_t{3} + has_ids + is_gradient &&
              frame.results.size() == (is_gradient ? 3 : 1),
          "the operands and the results must be those that the attributes call for");
  const ffi::AnyBuffer x = frame.operand(0);
  const Extents shape = shape_of(x);
  require(shape.size() >= 2 && shape_of(frame.operand(1)).size() == shape.size(),
          "x and the weights must have the same rank, of at least 2");
  require(accumulator_of(type_of(x)) == DType::kFloat32, "x must be float32, bfloat16 or float16");
  const Extents leading = shape.first(shape.size() - 2);

  Causal job{};
  job.type = type_of(x);
  job.channels_first = frame.get<bool>("channels_first");
  job.activation =
      named<Activation>("activation", frame.get<std::string_view>("activation"), kActivationNames);
  job.steps = shape[leading.size() + job.channels_first];
  job.channels = shape[leading.size() + !job.channels_first];
  require(job.steps > 0 && job.channels > 0, "x must have steps and channels");
  job.samples = static_cast<int64_t>(x.element_count()) / job.steps / job.channels;
  job.bands = ceil_div(job.steps, kCausalBand);
  job.taps = shape_of(frame.operand(1))[leading.size()] - 1;
  job.dilation = frame.get<int64_t>("dilation");
  require(job.taps >= 1 && job.taps <= kMaxCausalTaps && job.dilation >= 1 &&
              job.dilation <= kMaxCausalHistory,
          "there must be 1 to 32 taps, with a dilation of 1 to 128");
  job.history = (job.taps - 1) * job.dilation;
  require(job.history <= kMaxCausalHistory, "the taps must reach back at most 128 steps");

  const auto data = [&](ffi::AnyBuffer buffer, ffi::DataType type,
                        std::initializer_list<int64_t> rest) {
    const Extents own = shape_of(buffer);
    require(buffer.element_type() == type && own.size() == leading.size() + rest.size() &&
                std::ranges::equal(own.first(leading.size()), leading) &&
                std::ranges::equal(own.last(rest.size()), rest),
            "an array's shape or type does not go with x and the weights");
    return buffer.untyped_data();
  };
  const auto image = [&](ffi::AnyBuffer buffer, int64_t steps) {
    return job.channels_first ? data(buffer, x.element_type(), {job.channels, steps})
                              : data(buffer, x.element_type(), {steps, job.channels});
  };
  job.x = x.untyped_data();
  job.weights = static_cast<float*>(data(frame.operand(1), ffi::F32, {job.taps + 1, job.channels}));
  job.state = image(frame.operand(2), job.history);
  if (has_ids) job.ids = static_cast<int32_t*>(data(frame.operand(3), ffi::S32, {job.steps}));
  job.result = image(frame.result(0), job.steps);
  if (is_gradient) {
    job.dy = image(frame.operand(3 + has_ids), job.steps);
    job.partials = static_cast<float*>(
        data(frame.result(1), ffi::F32, {job.bands, job.taps + 1, job.channels}));
    job.dstate = image(frame.result(2), job.history);
  }
  return job;
}

}  // namespace jaxconv
