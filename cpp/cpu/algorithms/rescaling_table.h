// A call's Rescaling, as the kernels read it. See PerChannel.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "core/rescaling.h"
#include "cpu/kernels/kernels.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {

class RescalingTable {
 public:
  // Each factor has room for a copy of that many values. Without a rescaling, it only converts.
  RescalingTable(const Rescaling* given, int64_t size)
      : given_(given ? *given : Rescaling{}),
        pitch_(size + kPanelColumns),
        rows_(std::ssize(kFactors) * pitch_),
        own_(given_) {
    for (size_t n = 0; n < kFactors.size(); ++n) {
      Factor& factor = own_.*kFactors[n];
      if (!factor || factor.pitch > 0) continue;
      std::fill_n(row(n), kPanelColumns, number_of(factor, 0));
      factor.values = row(n);
    }
    if (own_.gives_bytes) move_limits_first();
  }

  const Rescaling& rescaling() const { return own_; }

  // From now on, the kernels read copy(values, room) of each factor that goes by channels.
  void copy_rows(const auto& copy) {
    for (size_t n = 0; n < kFactors.size(); ++n) {
      if (const Factor& given = given_.*kFactors[n]; given.pitch > 0)
        (own_.*kFactors[n]).values = copy(static_cast<const float*>(given.values), row(n));
    }
  }

 private:
  static constexpr std::array kFactors{&Rescaling::scale, &Rescaling::shift, &Rescaling::step,
                                       &Rescaling::zero};
  static constexpr int64_t kPanelColumns = kMaxVectorBytes / sizeof(float) * kMaxVectors;

  // It is NaN if the channels differ.
  static float number_of(const Factor& factor, float neutral) {
    if (factor.pitch > 0) return NAN;
    return factor.values ? *static_cast<const float*>(factor.values)
                         : factor.constant.value_or(neutral);
  }

  float* row(size_t n) const { return rows_.data() + n * pitch_; }

  // The way from a real value to a byte never descends, so its limits can come before it.
  void move_limits_first() {
    const float step = number_of(given_.step, 1);
    const float zero = number_of(given_.zero, 0);
    const auto is_small = [](float value) { return std::abs(value) <= 0x1p16F; };
    // Nothing then overflows, and what underflows is rounded to zero anyway.
    const bool is_tame = step >= 0x1p-60F && step <= 0x1p60F && zero == std::round(zero) &&
                         is_small(zero) && is_small(own_.least) && is_small(own_.most);
    if (!is_tame || own_.activation == Activation::kLeakyRelu) return;
    const auto limited = [&](float real) {
      return std::min(std::max(real, (own_.least - zero) * step), (own_.most - zero) * step);
    };
    const float least = limited(own_.activation == Activation::kNone ? -HUGE_VALF : 0);
    own_.most = limited(own_.activation == Activation::kRelu6 ? 6 : HUGE_VALF);
    own_.least = least;
    own_.activation = Activation::kNone;
    own_.inverse_step = 1 / step;
  }

  Rescaling given_;
  int64_t pitch_;
  AlignedArray<float> rows_;
  Rescaling own_;
};

}  // namespace jaxconv::cpu
