// The tile of the implicit algorithms on AMX: two strips by two vectors. See AmxKernels.
#pragma once

#include "cpu/kernels/amx_instructions.h"
#include "cpu/kernels/copy.h"

namespace jaxconv::cpu::JAXCONV_ISA::amx {

static_assert(kLanes<float> == kAmxSide);

// Registers 0 to 3 hold the sums, 4 and 5 the strips of a, and 6 and 7 the vectors of b.
template <class Acc, int kStrips, int kVectors>
[[gnu::flatten]] void multiply(const Tile<Acc>& tile, const Strips& strips) {
  constexpr int kWidth = kVectors * kAmxSide;
  const auto each = [](const auto& visit) __attribute__((always_inline)) {
    [&]<int... kAt>(std::integer_sequence<int, kAt...> /*all*/) {
      (visit.template operator()<kAt, kAt / kVectors, kAt % kVectors>(), ...);
    }(std::make_integer_sequence<int, kStrips * kVectors>{});
  };

  each([]<int kSums, int, int> { zero<kSums>(); });
  for (int64_t s = 0; s < tile.depth; s += kAmxSide) {
    const Acc* const a = tile.a + tile.steps[s];
    const Acc* const b = tile.b + s * tile.b_pitch;
    each([&]<int kSums, int kM, int kN> {
      if constexpr (kN == 0) load<4 + kM>(a + strips.starts[kM], strips.pitch);
      if constexpr (kM == 0) load<6 + kN>(b + kN * kAmxSide, tile.b_pitch);
      add_product<Acc, kSums, 4 + kM, 6 + kN>();
    });
  }

  alignas(kVectorBytes) Acc slots[kStrips * kAmxSide][kWidth];
  each([&]<int kSums, int kM, int kN> {
    store<kSums>(&slots[kM * kAmxSide][kN * kAmxSide], kWidth);
  });
  for (int64_t m = 0; m < strips.rows; ++m) {
    for (int n = 0; n < kWidth; n += kAmxSide) {
      Acc* const sum = tile.sums + m * kWidth + n;
      const auto terms = read<Vector<Acc>>(&slots[strips.slots[m]][n]);
      write(sum, tile.resume ? read<Vector<Acc>>(sum) + terms : terms);
    }
  }
}

template <class Acc>
void transpose_strip(const Acc* source, const int64_t* steps, int64_t depth, Acc* strip) {
  const int64_t pitch = (depth + kAmxSide - 1) / kAmxSide * kAmxSide;
  for (int64_t s = 0; s < depth; s += kAmxSide) {
    transpose_square(
        [&](int i) {
          return s + i < depth ? read<Vector<Acc>>(source + steps[s + i]) : Vector<Acc>{};
        },
        strip + s, pitch);
  }
}

template <class Acc>
consteval AmxKernels<Acc> kernels_for() noexcept {
  return {configure,
          release,
          {{multiply<Acc, 1, 1>, multiply<Acc, 1, 2>}, {multiply<Acc, 2, 1>, multiply<Acc, 2, 2>}},
          transpose_strip<Acc>};
}

}  // namespace jaxconv::cpu::JAXCONV_ISA::amx
