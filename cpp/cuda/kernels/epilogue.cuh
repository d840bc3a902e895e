// The epilogue, on packs of neighbouring channels.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/pack.cuh"
#include "cuda/planning/geometry.h"

namespace jaxconv::cuda {

struct Results {
  explicit Results(const Call& call)
      : epilogue(call.epilogue), channels(call.problem.result_channels()) {}

  Epilogue epilogue;
  Divisor channels;  // of the bias, which repeats where a kernel sees several pixels as one
};

// Finishes packs that all have the same channels. wgrad has no bias and no activation, and leaves
// out their code with kActivates.
template <class T, int kCount, bool kActivates = true>
class Finisher {
 public:
  using Acc = Accumulator<T>;
  using Sums = Pack<Acc, kCount>;

  JAXCONV_DEVICE explicit Finisher(const Results& results, int64_t replica = 0, int channel = 0)
      : epilogue_(results.epilogue) {
    if (!kActivates || !epilogue_.bias) return;
    const Acc* bias = static_cast<const Acc*>(epilogue_.bias) + replica * results.channels.value;
    int own = results.channels.pop(channel);
    JAXCONV_UNROLL
    for (Acc& each : bias_.at) {
      each = bias[own];
      own = own + 1 == results.channels.value ? 0 : own + 1;
    }
  }

  // Pack i goes to the result from element indices[i], or nowhere if that is negative. The packs go
  // through each stage together, so that they share its branches.
  template <int kPacks>
  JAXCONV_DEVICE void operator()(const int64_t (&indices)[kPacks], Sums (&packs)[kPacks]) const {
    const auto update = [&](const auto& function) {
      JAXCONV_UNROLL
      for (Sums& pack : packs) {
        JAXCONV_UNROLL
        for (int i = 0; i < kCount; ++i) pack.at[i] = function(pack.at[i], i);
      }
    };
    const auto alpha = Acc(epilogue_.alpha);
    update([&](Acc sum, int i) { return alpha * sum + bias_.at[i]; });
    if (epilogue_.c) {
      for_each_pack(epilogue_.c, indices, [&](int n, const auto* c) {
        const Sums addends = load_pack<kCount>(c);
        JAXCONV_UNROLL
        for (int i = 0; i < kCount; ++i) packs[n].at[i] += Acc(epilogue_.beta) * addends.at[i];
      });
    }
    if (kActivates && epilogue_.activation == Activation::kRelu) {
      update([](Acc z, int) { return activate(Activation::kRelu, z); });
    } else if constexpr (kActivates && std::is_floating_point_v<Acc>) {
      if (epilogue_.activation != Activation::kNone) {
        const bool is_gelu = epilogue_.activation == Activation::kGelu;
        const Acc linear = is_gelu ? Acc(kGeluLinear) : 1;
        update([&](Acc z, int) {
          return gated(z, z * (is_gelu ? linear + Acc(kGeluCubic) * z * z : linear));
        });
      }
    }
    for_each_pack(epilogue_.result, indices, [&](int n, auto* to) { store_pack(to, packs[n]); });
  }

  JAXCONV_DEVICE void operator()(int64_t index, const Sums& sums) const {
    Sums packs[] = {sums};
    (*this)({index}, packs);
  }

 private:
  // Calls visit(pack, address) with the addresses in an array of the result's type.
  template <class Void, int kPacks, class Visit>
  JAXCONV_DEVICE void for_each_pack(Void* array, const int64_t (&indices)[kPacks],
                                    const Visit& visit) const {
    const auto as = [&]<class Result>(Result) {
      using Element = std::conditional_t<std::is_const_v<Void>, const Result, Result>;
      JAXCONV_UNROLL
      for (int n = 0; n < kPacks; ++n) {
        if (indices[n] >= 0) visit(n, static_cast<Element*>(array) + indices[n]);
      }
    };
    if constexpr (sizeof(T) == 2) {
      if (epilogue_.type != DType::kFloat32) return as(T{});
    }
    as(Acc{});
  }

  const Epilogue& epilogue_;
  Sums bias_{};
};

template <class T, int kCount>
using GradientFinisher = Finisher<T, kCount, false>;

}  // namespace jaxconv::cuda
