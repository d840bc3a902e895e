// From a plan's run-time choices to template arguments.
#pragma once

#include <cstddef>

#include "scalar.h"

namespace jaxconv::cuda {

// Calls body.operator()<T, kRow>() with the operand type, and the row of a table of kRows.
template <size_t kRows, int kRow = 0, class Body>
void with_type_and_row(DType type, int row, const Body& body) {
  if (row == kRow)
    return with_operand_type(type, [&]<class T>(T) { body.template operator()<T, kRow>(); });
  if constexpr (kRow + 1 < kRows) with_type_and_row<kRows, kRow + 1>(type, row, body);
}

}  // namespace jaxconv::cuda
