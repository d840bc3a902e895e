// The arrays of a generated tail, as one thread sees them: kChannels neighbouring channels of kRows
// pixels.
#pragma once

#include <ptx.cuh>

#include "cuda/kernels/pack.cuh"
#include "cuda/planning/tail_plan.h"

namespace jaxconv::cuda {

// A pixel of the result, by its number in its sample.
struct Line {
  JAXCONV_DEVICE Line(int number = -1) : number(number), exists(number >= 0) {}
  JAXCONV_DEVICE Line(int number, bool exists) : number(number), exists(exists) {}

  int number;
  bool exists;
};

// Each kind of array overrides the steps that it takes part in.
struct ArraySteps {
  JAXCONV_DEVICE void open(const TailArray& /*array*/, int64_t /*sample*/, int /*channel*/) {}
  JAXCONV_DEVICE void ask_for(int /*line*/, int /*channels*/) const {}
  JAXCONV_DEVICE void fetch(int /*row*/, int /*line*/, int /*channels*/) {}
  JAXCONV_DEVICE void write(Line /*line*/, int /*channels*/) const {}
};

template <class T>
JAXCONV_DEVICE T* first_element(const TailArray& array, int64_t sample, int channel) {
  return static_cast<T*>(array.data) + sample * array.sample_pitch + channel;
}

template <class T, int kChannels, int kRows>
class Image : public ArraySteps {
 public:
  JAXCONV_DEVICE void open(const TailArray& array, int64_t sample, int channel) {
    first_ = first_element<T>(array, sample, channel);
  }
  JAXCONV_DEVICE void ask_for(int line, int channels) const {
    prefetch(nth_line(first_, line, channels));
  }
  JAXCONV_DEVICE void fetch(int row, int line, int channels) {
    rows_[row] = load<Stored<T, kChannels>>(nth_line(first_, line, channels));
  }
  JAXCONV_DEVICE float operator()(int row, int i) const {
    return static_cast<float>(widened<T, kChannels>(rows_[row]).at[i]);
  }

 private:
  const T* first_;
  Stored<T, kChannels> rows_[kRows];
};

template <class T, int kChannels, int /*kRows*/>
class PerChannel : public ArraySteps {
 public:
  JAXCONV_DEVICE void open(const TailArray& array, int64_t sample, int channel) {
    values_ = load_pack<kChannels>(first_element<const T>(array, sample, channel));
  }
  JAXCONV_DEVICE float operator()(int /*row*/, int i) const {
    return static_cast<float>(values_.at[i]);
  }

 private:
  Pack<Accumulator<T>, kChannels> values_;
};

template <class T, int /*kChannels*/, int kRows>
class PerPixel : public ArraySteps {
 public:
  JAXCONV_DEVICE void open(const TailArray& array, int64_t sample, int /*channel*/) {
    first_ = first_element<T>(array, sample, 0);
  }
  JAXCONV_DEVICE void fetch(int row, int line, int /*channels*/) { rows_[row] = first_[line]; }
  JAXCONV_DEVICE float operator()(int row, int /*i*/) const {
    return static_cast<float>(to_accumulator(rows_[row]));
  }

 private:
  const T* first_;
  T rows_[kRows];
};

template <class T, int /*kChannels*/, int /*kRows*/>
class PerSample : public ArraySteps {
 public:
  JAXCONV_DEVICE void open(const TailArray& array, int64_t sample, int /*channel*/) {
    value_ = static_cast<float>(to_accumulator(*first_element<T>(array, sample, 0)));
  }
  JAXCONV_DEVICE float operator()(int /*row*/, int /*i*/) const { return value_; }

 private:
  float value_;
};

// The tail sets one pixel's values, which are then rounded and written. Integers are cut.
template <class T, int kChannels, int /*kRows*/>
class Result : public ArraySteps {
 public:
  JAXCONV_DEVICE void open(const TailArray& array, int64_t sample, int channel) {
    first_ = first_element<T>(array, sample, channel);
  }
  JAXCONV_DEVICE void set(int i, float value) {
    values_.at[i] = static_cast<Accumulator<T>>(value);
  }
  JAXCONV_DEVICE void write(Line line, int channels) const {
    store_if(line.exists, nth_line(first_, line.number, channels), narrowed<T>(values_));
  }

 private:
  T* first_;
  Pack<Accumulator<T>, kChannels> values_;
};

// It is the same for all channels, so the thread that has the first one writes it.
template <class T, int /*kChannels*/, int /*kRows*/>
class PixelResult : public ArraySteps {
 public:
  JAXCONV_DEVICE void open(const TailArray& array, int64_t sample, int channel) {
    first_ = channel == 0 ? first_element<T>(array, sample, 0) : nullptr;
  }
  JAXCONV_DEVICE void set(int /*i*/, float value) { value_ = static_cast<Accumulator<T>>(value); }
  JAXCONV_DEVICE void write(Line line, int /*channels*/) const {
    if (line.exists && first_) first_[line.number] = from_accumulator<T>(value_);
  }

 private:
  T* first_;
  Accumulator<T> value_;
};

}  // namespace jaxconv::cuda
