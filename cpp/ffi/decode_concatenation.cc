#include "ffi/decode_concatenation.h"

#include <algorithm>

namespace jaxconv {

Concatenation decode_concatenation(const Frame& frame) {
  const ffi::AnyBuffer result = frame.result(0);
  const Extents shape = shape_of(result);
  require(frame.results.size() == 1 && !shape.empty() && result.element_count() > 0,
          "there must be one result, with channels and pixels");
  const auto words_of = [](ffi::AnyBuffer buffer) {
    const int64_t bytes = shape_of(buffer).back() * bytes_of(type_of(buffer));
    require(bytes % 4 == 0, "a pixel must be whole words of four bytes");
    return bytes / 4;
  };

  const int64_t pixels = static_cast<int64_t>(result.element_count()) / shape.back();
  Concatenation job{{}, pixels, 0, result.untyped_data()};
  for (size_t i = 0; i < frame.operands.size(); ++i) {
    const ffi::AnyBuffer part = frame.operand(i);
    const Extents own = shape_of(part);
    require(part.element_type() == result.element_type() && own.size() == shape.size() &&
                std::equal(shape.begin(), shape.end() - 1, own.begin()),
            "each part must have the result's type and pixels");
    job.parts.push_back({part.untyped_data(), words_of(part)});
    job.words += words_of(part);
  }
  require(job.words == words_of(result), "the result must have the channels of all parts");
  return job;
}

}  // namespace jaxconv
