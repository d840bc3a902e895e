// Pads an array of bytes with one value, and gives int8. An array of uint8 moves down by 128.
#pragma once

#include <cstdint>
#include <vector>

namespace jaxconv {

struct Padding {
  struct Extent {
    int64_t low;
    int64_t source;
    int64_t result;
  };

  std::vector<Extent> outer;  // the axes that number the rows
  Extent row;                 // in bytes
  bool is_unsigned;
  const void* source;
  const void* value;
  void* result;

  void for_each_address(const auto& visit) {
    visit(source);
    visit(value);
    visit(result);
  }
};

}  // namespace jaxconv
