// From a plan's run-time choices to template arguments.
#pragma once

#include <cstddef>

#include "core/scalar.h"

namespace jaxconv::cuda {

// Calls body.operator()<T, kRow>() with the operand type, and the row of a table of kRows.
template <size_t kRows, int kRow = 0, class Body>
void with_type_and_row(DType type, int row, const Body& body) {
  if (row == kRow)
    return with_operand_type(type, [&]<class T>(T) { body.template operator()<T, kRow>(); });
  if constexpr (kRow + 1 < kRows) with_type_and_row<kRows, kRow + 1>(type, row, body);
}

// Calls body.operator()<T>() with float, BFloat16 or Float16.
template <class Body>
void with_short_float(DType type, const Body& body) {
  with_operand_type(type, [&]<class T>(T) {
    if constexpr (std::is_same_v<Accumulator<T>, float>) body.template operator()<T>();
  });
}

}  // namespace jaxconv::cuda
