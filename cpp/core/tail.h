// What a CUDA kernel does to its result before it stores it. With v as that result:
//
//   v += bias
//   v = (v - centre) * scale + shift      unless it `pulls_back`
//   v += addend                           unless it `adds_late`
//   v = curve(v)                          or if it `pulls_back`, v *= curve'(z)
//   v += addend                           if it `adds_late`
//
// z is the gate, or without one (input - centre) * scale + shift. A step that has no operand is
// left out. Then it sums v; v * v, or with an input v * (input - centre); and v * scale, over each
// replica's pixels. Those are what a normalisation needs, forwards and backwards.
//
// The CPU runs any program here. On a GPU, an interpreter would cost more than the passes it saves.
#pragma once

#include <string_view>

#include "core/problem.h"

namespace jaxconv {

// With the parameters a, b and c. A gated one is z * gate(z).
enum class Curve : uint8_t {
  kNone,
  kRamp,  // has slope a below 0 and is flat from b, if that is not NaN. At 0 its slope is c.
  kLogisticGate,  // 1 / (1 + exp(-a * z - b * z^3))
  kHardGate,      // clamp(z + 3, 0, 6) / 6
  kNormalGate,    // the standard normal distribution
  kElu,           // a * (exp(z) - 1) below 0
};
inline constexpr std::string_view kCurveNames[] = {"none",      "ramp",        "logistic_gate",
                                                   "hard_gate", "normal_gate", "elu"};

enum class Step : uint8_t { kNone, kBias, kAffine, kAddend, kCurve };

inline constexpr int kMaxTailSums = 3;

// A value for each channel.
struct TailVector {
  const void* data = nullptr;
  int64_t pitch = 0;        // between replicas
  bool is_float32 = false;  // or else of the result's type
};

struct Tail {
  TailVector bias;  // always of the result's type
  TailVector centre;
  TailVector scale;
  TailVector shift;
  const void* addend = nullptr;  // these three are like the result
  const void* input = nullptr;
  const void* gate = nullptr;

  Curve curve = Curve::kNone;
  float a = 0;
  float b = 0;
  float c = 0;
  bool masks = false;  // whether a ramp's slope of zero also hides an infinity or a NaN in v
  bool pulls_back = false;
  bool adds_late = false;
  bool rectifies = false;  // whether max pooling's gradient takes max(z, 0) for its x
  unsigned roundings = 0;  // a bit for each Step whose result is rounded to the result's type

  Step keeps_before = Step::kNone;  // kAffine or kCurve, if v is also stored there
  void* kept = nullptr;
  float* sums = nullptr;  // [replica][sum][channel]

  JAXCONV_SHARED bool rounds(Step step) const {
    return (roundings >> static_cast<unsigned>(step) & 1U) != 0;
  }
};

// Throws std::invalid_argument. If it goes `by_sample`, each sample becomes a replica.
Problem with_tail(Problem problem, int64_t sums, bool by_sample);

}  // namespace jaxconv
