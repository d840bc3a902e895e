#include "ffi/decode_padding.h"

#include <utility>

namespace jaxconv {

Padding decode_padding(const Frame& frame) {
  require(frame.operands.size() == 2 && frame.results.size() == 1,
          "there must be two operands and one result");
  const ffi::AnyBuffer source = frame.operand(0);
  const ffi::AnyBuffer value = frame.operand(1);
  const ffi::AnyBuffer result = frame.result(0);
  const bool is_unsigned = source.element_type() == ffi::U8;
  require((is_unsigned || source.element_type() == ffi::S8) && result.element_type() == ffi::S8,
          "a padding takes int8 or uint8, and gives int8");
  require(value.element_type() == ffi::S8 && value.element_count() == 1,
          "the value must be one int8");
  const Extents low = frame.per_axis("low");
  require(shape_of(source).size() == low.size() && shape_of(result).size() == low.size(),
          "the array, the result and the padding must have the same axes");

  Padding job{{},
              {0, 1, 1},
              is_unsigned,
              source.untyped_data(),
              value.untyped_data(),
              result.untyped_data()};
  for (size_t i = 0; i < low.size(); ++i) {
    const Padding::Extent axis{low[i], shape_of(source)[i], shape_of(result)[i]};
    require(axis.source > 0 && axis.low >= 0 && axis.low <= axis.result - axis.source,
            "the array must not be empty, and must lie within the result");
    // A row reaches from the last padded axis to the end.
    if (axis.source == axis.result) {
      job.row = {job.row.low * axis.source, job.row.source * axis.source,
                 job.row.result * axis.source};
    } else {
      job.outer.push_back(std::exchange(job.row, axis));
    }
  }
  return job;
}

}  // namespace jaxconv
