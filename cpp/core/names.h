// What programs call things. Python reads its lists from here.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace jaxconv {

using Names = std::span<const std::string_view>;

// These are in the order of their enumerators.
inline constexpr std::string_view kPassNames[] = {"fprop", "dgrad", "wgrad"};
inline constexpr std::string_view kTypeNames[] = {"float32", "float64", "bfloat16", "float16",
                                                  "int8"};
inline constexpr std::string_view kHeadNames[] = {"", "pass", "max_pool_gradient", "nothing"};
inline constexpr std::string_view kBorderNames[] = {"zeros",     "circular",  "reflect",
                                                    "replicate", "symmetric", "constant"};
inline constexpr std::string_view kActivationNames[] = {
    "none", "relu", "silu", "gelu", "relu6", "leaky_relu", "hard_swish", "gelu_exact"};
inline constexpr Names kCudaActivationNames = Names(kActivationNames).first(4);

// Of all back ends, whichever of them are built. Each has a folder in cpu/algorithms or
// cuda/algorithms.
inline constexpr std::string_view kAlgorithmNames[] = {
    "direct", "im2col", "implicit_gemm", "depthwise", "winograd", "amx", "mma", "wgmma"};

template <class Enum>
Enum named(std::string_view what, std::string_view name, Names names) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string message = "unknown " + std::string(what) + " '" + std::string(name) + "'; expected:";
  for (const std::string_view known : names) message.append(" ").append(known);
  throw std::invalid_argument(message);
}

}  // namespace jaxconv
