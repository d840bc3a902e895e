#include "cuda/runtime/decode_tail.h"

namespace jaxconv::cuda {
namespace {

TailArray tail_array(ffi::AnyBuffer buffer, const Problem& problem) {
  const int64_t channels = problem.result_channels();
  const int64_t domain[] = {problem.replicas, problem.result_size() / channels, channels};
  const auto size = static_cast<int64_t>(buffer.element_count());
  const bool fills = size == problem.replicas * problem.result_size();
  const Extents shape = fills ? Extents(domain) : shape_of(buffer);
  require(shape.size() == 3, "a tail's arrays must fill its domain, or have three axes");
  for (int i = 0; i < 3; ++i) {
    require(shape[i] == domain[i] || shape[i] == 1, "a tail's arrays must broadcast to its domain");
  }
  require(reinterpret_cast<uintptr_t>(buffer.untyped_data()) % kAccessBytes == 0,
          "arrays must be aligned to 16 bytes, as XLA's are");
  return {buffer.untyped_data(), shape[0] == 1 ? 0 : size / shape[0]};
}

}  // namespace

const Generated& generated_code(const Frame& frame) {
  const auto text = [&](std::string_view name) { return frame.get<std::string_view>(name); };
  return loaded(text("digest"), text("image"), text("kernel"), text("entries"));
}

Tail decode_tail(const Frame& frame, const Problem& problem, int first_place) {
  const auto operands = static_cast<size_t>(frame.get<int64_t>("tail_operands"));
  const size_t others = 1 + (problem.tail_sums > 0);
  require(operands <= frame.operands.size() && frame.results.size() >= others,
          "there are fewer operands or results than the attributes call for");
  const size_t images = frame.results.size() - others;
  require(first_place + operands + images <= kMaxTailArrays, "a tail has at most 32 arrays");

  Tail tail{generated_code(frame), {}, nullptr};
  tail.params.samples = narrow(problem.replicas);
  tail.params.channels = narrow(problem.result_channels());
  TailArray* place = tail.params.arrays + first_place;
  for (size_t i = frame.operands.size() - operands; i < frame.operands.size(); ++i)
    *place++ = tail_array(frame.operand(i), problem);
  for (size_t i = 0; i < images; ++i) *place++ = tail_array(frame.result(i), problem);
  if (problem.tail_sums > 0) {
    const ffi::AnyBuffer sums = frame.result(images);
    require(sums.element_type() == ffi::F32 &&
                static_cast<int64_t>(sums.size_bytes()) == slot_bytes(problem),
            "the sums must be float32, of shape [samples, sums, channels]");
    tail.sums = static_cast<float*>(sums.untyped_data());
  }
  return tail;
}

}  // namespace jaxconv::cuda
