// The operations of a program. See program.h.
#pragma once

#include <cstdint>
#include <string_view>

namespace jaxconv {

// With operands a, b, c and d. Exported programs hold these numbers, so new ones go at the end.
enum class Op : uint8_t {
  kConstant,     // the float32 whose bits are the immediate
  kLoad,         // the array that the immediate numbers
  kStore,        // a goes there, rounded to nearest even. For integers it must fit, and is cut.
  kSumPixels,    // the sum of a * b over each sample's pixels goes there
  kSumChannels,  // and over each pixel's channels
  kMaxPixels,    // the greatest a among each sample's pixels goes there, or NaN if one is
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMax,  // these two keep NaN, and take -0 to be less than 0
  kMin,
  kMultiplyAdd,  // a * b + c
  kScaleShift,   // (a - b) * c + d
  kIfGreater,    // a > b ? c : d
  kIfAtLeast,    // a >= b ? c : d
  kIfEqual,      // a == b ? c : d
  kAbs,
  kRound,  // to the nearest integer, with ties to even
  kToBFloat16,
  kToFloat16,
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kLogistic,
  kErf,
  kErfc,
  kActivate,  // by the Activation that the immediate numbers
  kPullBack,  // b times that activation's derivative at a
  kSin,
  kCos,
};

constexpr bool reduces_pixels(Op op) { return op == Op::kSumPixels || op == Op::kMaxPixels; }

struct OpInfo {
  std::string_view name;
  int operands;
};

// In the order of the enumerators. Python reads this.
inline constexpr OpInfo kOps[] = {
    {"constant", 0},     {"load", 0},        {"store", 1},      {"sum_pixels", 2},
    {"sum_channels", 2}, {"max_pixels", 1},  {"add", 2},        {"sub", 2},
    {"mul", 2},          {"div", 2},         {"max", 2},        {"min", 2},
    {"multiply_add", 3}, {"scale_shift", 4}, {"if_greater", 4}, {"if_at_least", 4},
    {"if_equal", 4},     {"abs", 1},         {"round", 1},      {"to_bfloat16", 1},
    {"to_float16", 1},   {"sqrt", 1},        {"exp", 1},        {"expm1", 1},
    {"log", 1},          {"log1p", 1},       {"tanh", 1},       {"logistic", 1},
    {"erf", 1},          {"erfc", 1},        {"activate", 1},   {"pull_back", 2},
    {"sin", 1},          {"cos", 1}};

inline constexpr int kOpCount = static_cast<int>(Op::kCos) + 1;
inline constexpr int kMaxOperands = 4;
static_assert(sizeof kOps == kOpCount * sizeof(OpInfo));

// What a program's arrays can hold. A boolean is a kUInt8.
enum class Element : uint8_t { kFloat32, kBFloat16, kFloat16, kInt32, kInt8, kUInt8 };
inline constexpr int kElementKinds = 6;

}  // namespace jaxconv
