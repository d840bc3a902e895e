#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace jaxconv {

// A plan's figures by name, for programs to read. People read its description.
using Facts = std::vector<std::pair<std::string_view, int64_t>>;

}  // namespace jaxconv
