// Compiled once per instruction set, into the namespace JAXCONV_ISA.
#include "cpu/kernels/program.h"

#include "cpu/kernels/nonlinearity.h"
#include "cpu/kernels/row.h"

namespace jaxconv::cpu::JAXCONV_ISA {
namespace {

constexpr int kWidth = kLanes<float>;

JAXCONV_INLINE Floats or_nan_of(Floats b, Floats value) {
  return b == b ? value : b;  // NOLINT(misc-redundant-expression): not NaN
}

// Of two zeros, the maximum is the positive one and the minimum the negative one.
JAXCONV_INLINE Floats maximum(Floats a, Floats b) {
  const Words bits = reinterpret<Words>(a < b ? b : a) & (reinterpret<Words>(b) | 0x7fffffffU);
  return or_nan_of(b, reinterpret<Floats>(bits));
}

JAXCONV_INLINE Floats minimum(Floats a, Floats b) {
  return or_nan_of(b, with_sign_of(b, b < a ? b : a));
}

template <class T>
JAXCONV_INLINE Floats rounded_to(Floats value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = reinterpret<Words>(value);
    return or_nan_of(value, reinterpret<Floats>((bits + 0x7fffU + (bits >> 16U & 1U)) & ~0xffffU));
  } else {
    T narrow[kWidth];
    store(narrow, value);
    return load(narrow);
  }
}

template <Op kOp>
JAXCONV_INLINE Floats evaluate(Activation activation, Floats a, Floats b, Floats c, Floats d) {
  switch (kOp) {
    case Op::kAdd: return a + b;
    case Op::kSubtract: return a - b;
    case Op::kMultiply: return a * b;
    case Op::kDivide: return a / b;
    case Op::kMax: return maximum(a, b);
    case Op::kMaxPixels: return maximum(c, a);
    case Op::kMin: return minimum(a, b);
    case Op::kSumPixels:
    case Op::kMultiplyAdd: return a * b + c;
    case Op::kScaleShift: return (a - b) * c + d;
    case Op::kIfGreater: return a > b ? c : d;
    case Op::kIfAtLeast: return a >= b ? c : d;
    case Op::kIfEqual: return a == b ? c : d;
    case Op::kAbs: return magnitude(a);
    case Op::kRound: return nearest_integer(a);
    case Op::kToBFloat16: return rounded_to<BFloat16>(a);
    case Op::kToFloat16: return rounded_to<Float16>(a);
    case Op::kSqrt: return square_root(a);
    case Op::kExp: return exponential(a);
    case Op::kExpm1: return exponential_minus_one(a);
    case Op::kLog: return logarithm(a);
    case Op::kLog1p: return logarithm_of_one_plus(a);
    case Op::kTanh: return hyperbolic_tangent(a);
    case Op::kLogistic: return sigmoid(a);
    case Op::kErf: return error_function(a);
    case Op::kErfc: return complementary_error(a);
    case Op::kSin: return sine<false>(a);
    case Op::kCos: return sine<true>(a);
    case Op::kActivate: return apply(activation, a);
    case Op::kPullBack: return pull_back(activation, a, b);
    default: __builtin_unreachable();
  }
}

// Walks a strip a unit at a time. A constant stays in a register.
template <bool kIsConstant>
class Cursor {
 public:
  JAXCONV_INLINE explicit Cursor(const Strip& strip)
      : unit(strip.values), first_(strip.values), end_(strip.values + strip.period) {
    if constexpr (kIsConstant) constant_ = load(first_);
  }

  JAXCONV_INLINE Floats operator[](int64_t at) const {
    return kIsConstant ? constant_ : load(unit + at);
  }
  JAXCONV_INLINE void advance() {
    if constexpr (!kIsConstant) unit = unit + kStripUnit < end_ ? unit + kStripUnit : first_;
  }

  float* unit;

 private:
  float* first_;
  float* end_;
  Floats constant_{};
};

// `kConstants` has a bit for each operand that is one, or that the operation does not have.
template <Op kOp, unsigned kConstants>
[[gnu::flatten]] void compute_with(const Step& job, int64_t count) {
  constexpr bool kReduces = reduces_pixels(kOp);
  // Short operations need many vectors to hide the loop's own instructions.
  constexpr int kTogether = kOp < Op::kToFloat16 && kWidth >= 8 ? kStripUnit / kWidth : 1;
  Cursor<(kConstants & 1U) != 0> a(job.operands[0]);
  Cursor<(kConstants & 2U) != 0> b(job.operands[1]);
  Cursor<(kConstants & 4U) != 0> c(job.operands[2]);
  Cursor<(kConstants & 8U) != 0> d(job.operands[3]);
  Cursor<false> result(job.result);
  const auto activation = static_cast<Activation>(job.immediate);
  for (; count > (kReduces ? kStripUnit - 1 : 0); count -= kStripUnit) {
    for (int first = 0; first < kStripUnit; first += kTogether * kWidth) {
      JAXCONV_UNROLL
      for (int n = 0; n < kTogether; ++n) {
        const int at = first + n * kWidth;
        const Floats third = kReduces ? result[at] : c[at];
        store(result.unit + at, evaluate<kOp>(activation, a[at], b[at], third, d[at]));
      }
    }
    a.advance(), b.advance(), c.advance(), d.advance(), result.advance();
  }
  if constexpr (kReduces) {
    along_row(count, [&](auto part) {
      part.put(result.unit,
               evaluate<kOp>(activation, a[part.at], b[part.at], result[part.at], Floats{}));
    });
  }
}

// Loads limit the short operations, so those have a loop for each set of constant operands.
template <Op kOp, int kOperand = 0, unsigned kConstants = 0>
void compute(const Step& job, int64_t count) {
  constexpr int kOperands = kOps[static_cast<int>(kOp)].operands;
  if constexpr (kOperand == kOperands) {
    compute_with<kOp, (kConstants | ~0U << kOperands) & 15U>(job, count);
  } else {
    if constexpr (kOp < Op::kAbs && kOp != Op::kScaleShift) {
      if (job.operands[kOperand].period == 0) {
        return compute<kOp, kOperand + 1, kConstants | 1U << kOperand>(job, count);
      }
    }
    compute<kOp, kOperand + 1, kConstants>(job, count);
  }
}

// A period is whole rows, so no row wraps around.
[[gnu::flatten]] void sum_rows(const Step& job, int64_t rows, int64_t width, float* sums) {
  constexpr int64_t kSerial = int64_t{128} * kWidth;  // keeps a long row's sum accurate
  const auto [a, b] = std::pair{job.operands[0], job.operands[1]};
  int64_t starts[2] = {};
  for (int64_t row = 0; row < rows; ++row) {
    Floats total{};
    for (int64_t done = 0; done < width; done += kSerial) {
      Floats sum{};
      along_row(width - done < kSerial ? width - done : kSerial, [&](auto part) {
        const auto of = [&](const Strip& strip, int64_t start) {
          return strip.period == 0 ? load(strip.values) : part.get(strip.values + start + done);
        };
        sum += part.inside(of(a, starts[0]) * of(b, starts[1]));
      });
      total += sum;
    }
    sums[row] = sum_of_lanes<float>(total);
    starts[0] = starts[0] + width < a.period ? starts[0] + width : 0;
    starts[1] = starts[1] + width < b.period ? starts[1] + width : 0;
  }
}

template <class T>
JAXCONV_INLINE Floats widened(const T* from) {
  if constexpr (std::is_integral_v<T>) {
    return __builtin_convertvector(load(from), Floats);
  } else {
    return load(from);
  }
}

template <class T>
JAXCONV_INLINE void narrow_into(T* to, Floats value) {
  if constexpr (std::is_integral_v<T>) {
    store_low_parts(to, __builtin_convertvector(value, Vector<int32_t>));
  } else {
    store(to, value);
  }
}

template <class T>
[[gnu::flatten]] void gather(const void* array, const Run* runs, int64_t count, float* strip) {
  for (const Run* run = runs; run < runs + count; strip += run->length, ++run) {
    const T* from = static_cast<const T*>(array) + run->offset;
    const int64_t whole = run->length / kWidth * kWidth;
    for (int64_t at = 0; at < whole; at += kWidth) store(strip + at, widened(from + at));
    if (whole == run->length) continue;
    T last[kWidth] = {};
    copy_few<kWidth>(from + whole, last, run->length - whole);
    store(strip + whole, widened(last));
  }
}

template <class T>
[[gnu::flatten]] void scatter(void* array, const Run* runs, int64_t count, const float* strip) {
  for (const Run* run = runs; run < runs + count; strip += run->length, ++run) {
    T* to = static_cast<T*>(array) + run->offset;
    const int64_t whole = run->length / kWidth * kWidth;
    for (int64_t at = 0; at < whole; at += kWidth) narrow_into(to + at, load(strip + at));
    if (whole == run->length) continue;
    T last[kWidth];
    narrow_into(last, LastVector{whole, run->length - whole}.get(strip));
    copy_few<kWidth>(last, to + whole, run->length - whole);
  }
}

void spread(const float* values, int64_t count, int64_t width, float* strip) {
  for (int64_t row = 0; row < count; ++row, strip += width) {
    const Floats value = broadcast(values[row]);
    for (int64_t at = 0; at < width; at += kWidth) store(strip + at, value);
  }
}

template <int kOp = static_cast<int>(Op::kMaxPixels)>
constexpr void enter_operations(ProgramKernels& kernels) {
  kernels.compute[kOp] = compute<static_cast<Op>(kOp)>;
  if constexpr (kOp + 1 < kOpCount) enter_operations<kOp + 1>(kernels);
}

template <class... T>
consteval ProgramKernels kernels_for() noexcept {
  ProgramKernels kernels{{}, {gather<T>...}, {scatter<T>...}, spread, sum_rows};
  kernels.compute[static_cast<int>(Op::kSumPixels)] = compute<Op::kSumPixels>;
  enter_operations(kernels);
  return kernels;
}

}  // namespace

extern constinit const ProgramKernels kProgram =
    kernels_for<float, BFloat16, Float16, int32_t, int8_t, uint8_t>();

}  // namespace jaxconv::cpu::JAXCONV_ISA
