#include "ffi/decode_concatenation.h"

#include <algorithm>
#include <iterator>
#include <vector>

namespace jaxconv {

Concatenation decode_concatenation(const Frame& frame) {
  const ffi::AnyBuffer result = frame.result(0);
  const auto with_rows = [](ffi::AnyBuffer buffer) {
    std::vector<int64_t> shape{1, 1};
    std::ranges::copy(shape_of(buffer), std::back_inserter(shape));
    return shape;
  };
  const std::vector<int64_t> shape = with_rows(result);
  require(frame.results.size() == 1 && shape.size() > 2 && result.element_count() > 0,
          "there must be one result, with channels and pixels");
  const auto words_of = [](ffi::AnyBuffer buffer) {
    const int64_t bytes = shape_of(buffer).back() * bytes_of(type_of(buffer));
    require(bytes % 4 == 0, "a pixel must be whole words of four bytes");
    return bytes / 4;
  };

  const int64_t pixels = static_cast<int64_t>(result.element_count()) / shape.back();
  Concatenation job{{}, pixels, shape.rbegin()[1], 0, result.untyped_data()};
  for (size_t i = 0; i < frame.operands.size(); ++i) {
    const ffi::AnyBuffer part = frame.operand(i);
    const std::vector<int64_t> own = with_rows(part);
    require(part.element_type() == result.element_type() && own.size() == shape.size() &&
                std::equal(shape.begin(), shape.end() - 3, own.begin()),
            "each part must have the result's type and pixels");
    const auto factor = [&](int from_last) {
      const int64_t small = own.rbegin()[from_last];
      require(small > 0 && shape.rbegin()[from_last] % small == 0,
              "a part's rows and columns must divide the result's");
      return shape.rbegin()[from_last] / small;
    };
    job.parts.push_back({part.untyped_data(), words_of(part), factor(2), factor(1)});
    job.words += words_of(part);
  }
  require(job.words == words_of(result), "the result must have the channels of all parts");
  return job;
}

}  // namespace jaxconv
