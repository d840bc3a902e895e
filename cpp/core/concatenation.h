// Joins arrays along their last axis. It moves their bits, in words of four bytes.
#pragma once

#include <cstdint>
#include <vector>

namespace jaxconv {

struct Concatenation {
  struct Part {
    const void* data;
    int64_t words;  // of each pixel
  };

  std::vector<Part> parts;
  int64_t pixels;
  int64_t words;
  void* result;

  void for_each_address(const auto& visit) {
    for (Part& part : parts) visit(part.data);
    visit(result);
  }
};

}  // namespace jaxconv
