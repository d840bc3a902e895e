#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/algorithms/operations.h"
#include "cpu/algorithms/program/runner.h"
#include "cpu/support/ranges.h"

namespace jaxconv::cpu {
namespace {

int64_t rows_per_sample(const MaxPool& job) { return job.axes[0].output * job.axes[1].output; }

int64_t sample_size(const MaxPool& job) {
  return job.axes[0].input * job.axes[1].input * job.axes[2].input * job.channels;
}

// Prefetching halves the time for an x from memory, and costs a sixth for one from the last cache.
// The gradient's x was written long ago, so a smaller one has left the cache too.
int64_t prefetching_pace(const MaxPool& job) {
  const auto& [depth, height, width] = job.axes;
  const int64_t least_bytes = job.dy ? 2 << 20 : 8 << 20;
  const bool is_large = job.samples * sample_size(job) * bytes_of(job.type) >= least_bytes;
  const bool has_gaps = height.stride > height.kernel || width.stride > width.kernel;
  const bool has_whole_lines = job.channels * bytes_of(job.type) >= kLineBytes;
  const bool pays = is_large && has_whole_lines && height.output > 1 && !has_gaps;
  return pays ? height.stride * width.stride : 0;
}

// Describes rows of windows to the kernels. For one thread.
class WindowRows {
 public:
  explicit WindowRows(const MaxPool& job)
      : job_(job), pace_(prefetching_pace(job)), sources_(job.axes[0].kernel * job.axes[1].kernel) {
    const Axis& width = job.axes[2];
    if (job.channels > 1 && job.dy) offsets_.resize(sources_.size() * width.kernel);
    if (job.channels > 1) return;
    const int64_t span = (width.output - 1) * width.stride + width.reach() + 1;
    lines_.resize((job.dy ? std::ssize(sources_) : 1) * span + kLinePadding);
  }

  // `row` counts the rows of y over all samples.
  PoolRow operator()(int64_t row, Range channels) {
    const auto& [depth, height, width] = job_.axes;
    if (row != next_row_ || ++at_[3] == height.output) {  // dividing takes longer than a short row
      at_ = unravel(row, {1, job_.samples, depth.output, height.output});
    }
    next_row_ = row + 1;
    const Coordinates& at = at_;
    auto source = sources_.begin();
    for (int64_t i = 0; i < depth.kernel; ++i) {
      const int64_t plane = at[2] * depth.stride + i * depth.dilation - depth.pad;
      for (int64_t j = 0; j < height.kernel; ++j) {
        const int64_t line = at[3] * height.stride + j * height.dilation - height.pad;
        const bool exists = plane >= 0 && plane < depth.input && line >= 0 && line < height.input;
        *source++ = exists ? ((at[1] * depth.input + plane) * height.input + line) * row_size() +
                                 channels.begin
                           : -1;
      }
    }
    return {.axis = width,
            .sources = sources_.data(),
            .source_count = std::ssize(sources_),
            .target = row * width.output * job_.channels + channels.begin,
            .pitch = job_.channels,
            .channels = channels.size(),
            .upcoming = pace_ > 0 ? reach() : 0,
            .pace = channels.size() == job_.channels ? pace_ : 0,
            .x = job_.x,
            .dy = job_.dy,
            .result = job_.result,
            .offsets = offsets_.data(),
            .lines = lines_.data()};
  }

  // The offset after the last row of x that the latest windows cover.
  int64_t reach() const {
    const int64_t last = std::ranges::max(sources_);
    return last < 0 ? 0 : (last / row_size() + 1) * row_size();
  }

  // The offset before which neither the latest windows nor any later ones cover anything.
  int64_t start() const {
    const auto& [depth, height, width] = job_.axes;
    const int64_t plane = at_[2] * depth.stride - depth.pad;
    const int64_t line = std::clamp<int64_t>(at_[3] * height.stride - height.pad, 0, height.input);
    const int64_t rows =
        std::clamp<int64_t>(plane * height.input + line, 0, depth.input * height.input);
    return at_[1] * sample_size(job_) + rows * row_size();
  }

 private:
  int64_t row_size() const { return job_.axes[2].input * job_.channels; }

  const MaxPool& job_;
  int64_t pace_;
  int64_t next_row_ = -1;
  Coordinates at_{};
  List<int64_t> sources_;
  List<int64_t> offsets_;
  List<float> lines_;
};

// Zeroes some channels of the pixels of dx between two offsets.
void clear(const MaxPool& job, Range offsets, Range channels) {
  const int64_t bytes = bytes_of(job.type);
  const bool whole = channels.size() == job.channels;
  const int64_t step = whole ? offsets.size() : job.channels;
  for (int64_t at = offsets.begin; at < offsets.end; at += step) {
    std::memset(static_cast<char*>(job.result) + (at + channels.begin) * bytes, 0,
                (whole ? step : channels.size()) * bytes);
  }
}

// It clears dx just ahead of the windows, and hands it to the tail just behind them, so that both
// find it in the cache.
void spread_gradient(const MaxPool& job, int64_t sample, Range channels, WindowRows& rows,
                     Runner* tail) {
  const auto kernel = streaming_kernels(job.type).max_pool_gradient[job.channels == 1];
  int64_t cleared = sample * sample_size(job);
  int64_t finished = cleared;
  const auto clear_until = [&](int64_t end) {
    if (end > cleared) clear(job, {std::exchange(cleared, end), end}, channels);
  };
  const auto finish_until = [&](int64_t end) {
    clear_until(end);
    if (tail && end > finished) tail->add(finished, (end - finished) / job.channels);
    finished = end;
  };
  for (int64_t row = 0; row < rows_per_sample(job); ++row) {
    const PoolRow windows = rows(sample * rows_per_sample(job) + row, channels);
    finish_until(rows.start());
    clear_until(rows.reach());
    kernel(windows);
  }
  finish_until((sample + 1) * sample_size(job));
}

}  // namespace

void max_pool(const MaxPool& job, const Pool& pool) {
  const auto kernel = streaming_kernels(job.type).max_pool[job.channels == 1];
  const Pool used = pool.for_streaming(job.samples * sample_size(job));
  parallel_for(used, job.samples * rows_per_sample(job), [&](int64_t begin, int64_t end) {
    WindowRows rows(job);
    for (int64_t row = begin; row < end; ++row) kernel(rows(row, {0, job.channels}));
  });
}

// Windows overlap, so one thread owns a block of channels through a whole sample. If there are too
// few samples for whole pixels, or they are too small to pay for sums of their own, the tail runs
// afterwards.
void max_pool_gradient(const MaxPool& job, const Program* tail, const Pool& pool) {
  constexpr int64_t kLeastFusedSample = 2048;  // values
  const Pool used = pool.for_streaming(job.samples * sample_size(job));
  const int64_t most = ceil_div(job.channels, ceil_div(used.threads, job.samples));
  const int64_t block = even_piece(job.channels, most, kLineBytes / bytes_of(job.type));
  const int64_t blocks = ceil_div(job.channels, block);
  const bool is_fused =
      tail && job.samples >= used.threads && sample_size(job) >= kLeastFusedSample;
  const Ledger ledger(is_fused ? tail : nullptr, pool);
  share_out(used, job.samples * blocks, [&](const Share& share) {
    WindowRows rows(job);
    Runner runner(ledger, share);
    share.for_each([&](int64_t item) {
      const Range channels = nth_piece(item % blocks, block, job.channels);
      runner.start(item, channels);
      spread_gradient(job, item / blocks, channels, rows, is_fused ? &runner : nullptr);
      runner.finish();
    });
  });
  ledger.close();
  if (tail && !is_fused) run_program(*tail, pool);
}

}  // namespace jaxconv::cpu
