// One pass of one convolution, as every planner and kernel sees it.
//
//   y[n, o, g, k] = sum over t, c of x[n, o * stride + t * dilation - pad, g, c] * w[t, c, g, k]
//
// Outside its extent, x is what the axis's border says. dgrad and wgrad are the transposes in x and
// in w. All three arrays are dense and row-major, and hold `replicas` independent problems one
// after another.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAXCONV_SHARED __host__ __device__ __forceinline__
#else
#define JAXCONV_SHARED inline
#endif

namespace jaxconv {

inline constexpr int kTunedRank = 3;
inline constexpr int kMaxRank = 6;

// Keeps every coordinate, position * stride + tap * dilation - pad, inside 64 bits.
inline constexpr int64_t kMaxExtent = INT32_MAX;

enum class Pass : uint8_t { kFprop, kDgrad, kWgrad };
enum class DType : uint8_t { kFloat32, kFloat64, kBFloat16, kFloat16, kInt8, kInt32 };
// The padding modes, as numpy.pad has them. The constant is the call's Fill.
enum class Border : uint8_t { kZeros, kCircular, kReflect, kReplicate, kSymmetric, kConstant };

enum class Activation : uint8_t {
  kNone,
  kRelu,
  kSilu,
  kGelu,
  kRelu6,
  kLeakyRelu,
  kHardSwish,
  kGeluExact,
};

// What a generated CUDA kernel runs before its tail. The last two are planned as depthwise passes.
enum class Head : uint8_t { kNoTail, kPass, kMaxPoolGradient, kNothing };

// GELU's tanh form equals z * sigmoid(kGeluLinear * z + kGeluCubic * z^3).
inline constexpr double kGeluLinear = 1.5957691216057308;  // sqrt(8 / pi)
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;

JAXCONV_SHARED constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAXCONV_SHARED constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Device code cannot call std::min and std::max.
template <class T>
JAXCONV_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
JAXCONV_SHARED constexpr T greater(T a, T b) {
  return b > a ? b : a;
}

constexpr DType accumulator_of(DType type) {
  if (type == DType::kInt8 || type == DType::kInt32) return DType::kInt32;
  return type == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

constexpr int64_t bytes_of(DType type) {
  switch (type) {
    case DType::kFloat64: return 8;
    case DType::kBFloat16:
    case DType::kFloat16: return 2;
    case DType::kInt8: return 1;
    default: return 4;
  }
}

// Both extents are given, so the padding at the high end is implied.
struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 0;
  Border border = Border::kZeros;
  bool is_causal = false;  // along it, a later input must not even round an earlier result

  int64_t reach() const { return (kernel - 1) * dilation; }  // from the first tap to the last
  bool operator==(const Axis&) const = default;
};

struct Problem {
  Pass pass = Pass::kFprop;
  DType type = DType::kFloat32;
  bool flip = false;
  bool highest_precision = false;
  bool wants_plain_sums = false;   // for its values, with which Winograd would break a promise
  bool channels_first = false;     // x and y are [*batch, channels, *pixels], which few can read
  bool transposed_filter = false;  // w is [*kernel, outputs, inputs], likewise
  bool taps_last = false;          // w is [outputs, inputs, *kernel], likewise
  bool is_prepared = false;        // the call also has w in the form that the CPU's tiles read
  bool shares_filter = false;      // the replicas are the samples that a tail tells apart
  Head head = Head::kNoTail;
  int tail_sums = 0;
  int summed_row_bytes = 0;  // of a pixel of the head's result, if the tail sums over its channels
  int rank = kTunedRank;     // kTunedRank or kMaxRank: lower ranks get leading axes of extent 1
  Axis axes[kMaxRank];
  int64_t replicas = 1;
  int64_t batch = 1;
  int64_t groups = 1;
  int64_t group_inputs = 1;
  int64_t group_outputs = 1;

  bool has_tail() const { return head != Head::kNoTail; }

  JAXCONV_SHARED int64_t filters() const { return shares_filter ? 1 : replicas; }
  JAXCONV_SHARED int64_t inputs() const { return groups * group_inputs; }
  JAXCONV_SHARED int64_t outputs() const { return groups * group_outputs; }
  JAXCONV_SHARED int64_t taps() const { return product<&Axis::kernel>(); }
  JAXCONV_SHARED int64_t input_pixels() const { return batch * product<&Axis::input>(); }
  JAXCONV_SHARED int64_t output_pixels() const { return batch * product<&Axis::output>(); }

  // Elements of one replica. The passes take (x, w), (dy, w) and (x, dy) as their (a, b).
  JAXCONV_SHARED int64_t x_size() const { return input_pixels() * inputs(); }
  JAXCONV_SHARED int64_t y_size() const { return output_pixels() * outputs(); }
  JAXCONV_SHARED int64_t w_size() const { return taps() * group_inputs * outputs(); }
  JAXCONV_SHARED int64_t a_size() const { return pass == Pass::kDgrad ? y_size() : x_size(); }
  JAXCONV_SHARED int64_t b_size() const { return pass == Pass::kWgrad ? y_size() : w_size(); }
  JAXCONV_SHARED int64_t result_size() const {
    if (pass == Pass::kWgrad) return w_size();
    return pass == Pass::kFprop ? y_size() : x_size();
  }
  JAXCONV_SHARED int64_t result_channels() const {
    return pass == Pass::kDgrad ? inputs() : outputs();
  }

  bool operator==(const Problem&) const = default;
  bool empty() const { return replicas == 0 || x_size() == 0 || y_size() == 0; }
  bool pads_with_zeros() const {
    bool zeros = true;
    for (const Axis& axis : axes) zeros &= axis.border == Border::kZeros;
    return zeros;
  }
  double multiplies() const {
    return static_cast<double>(output_pixels()) * static_cast<double>(w_size());
  }

 private:
  template <int64_t Axis::* kExtent>
  JAXCONV_SHARED int64_t product() const {
    int64_t total = 1;
    for (const Axis& axis : axes) total *= axis.*kExtent;
    return total;
  }
};

struct Program;
struct Rescaling;

inline constexpr double kUsualLeak = 0.01;

// result = activation((alpha * sum - centre) * scale + bias + beta * c), in the accumulator's type,
// rounded once. Only the CPU has the centre, the scale, the tail and the activations after kGelu.
struct Epilogue {
  void* result = nullptr;
  const void* bias = nullptr;    // per replica and result channel, in the accumulator's type
  const void* scale = nullptr;   // likewise
  const void* centre = nullptr;  // likewise, and only with a scale
  const void* c = nullptr;       // like the result, and may be the same memory
  double alpha = 1;
  double beta = 0;
  Activation activation = Activation::kNone;
  DType type = DType::kFloat32;  // of the result: the operands', the accumulator's, or float32
  const Rescaling* rescaling = nullptr;  // of int32 sums, after all the above. Only the CPU has it.
  const Program* tail = nullptr;         // which then runs on the result
  double leak = kUsualLeak;              // the slope of kLeakyRelu below zero

  // Nothing but a bias and ReLU.
  bool is_simple() const {
    return alpha == 1 && !c && (activation == Activation::kNone || activation == Activation::kRelu);
  }
};

// The first frames of each sample of x, where they lie apart from the others. A frame is a place
// along the first of three axes, and the problem counts them all.
struct Front {
  const void* data = nullptr;
  int64_t frames = 0;
};

// How a quantised image is read. Its padding stands for its zero point.
struct Fill {
  const void* value = nullptr;  // one int8, or none for zero
  bool is_unsigned = false;     // x is uint8, and counts as 128 less
  bool is_subtracted = false;   // from x and its padding
};

struct Call {
  Problem problem;
  const void* a = nullptr;
  const void* b = nullptr;
  Epilogue epilogue;
  const void* prepared = nullptr;
  Front front = {};  // only on the CPU
  Fill fill = {};    // likewise
};

}  // namespace jaxconv
