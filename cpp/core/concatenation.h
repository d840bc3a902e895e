// Joins arrays along their last axis. It moves their bits, in words of four bytes.
//
// The two axes before that are the rows and the columns. A part with fewer repeats each of its own.
#pragma once

#include <cstdint>
#include <vector>

namespace jaxconv {

struct Concatenation {
  struct Part {
    const void* data;
    int64_t words;  // of each pixel
    int64_t row_factor;
    int64_t column_factor;
  };

  std::vector<Part> parts;
  int64_t pixels;
  int64_t columns;
  int64_t words;
  void* result;

  void for_each_address(const auto& visit) {
    for (Part& part : parts) visit(part.data);
    visit(result);
  }
};

}  // namespace jaxconv
