#include "cpu/runtime/chain.h"

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/algorithms/operations.h"
#include "cpu/runtime/preparation.h"
#include "cpu/runtime/run.h"
#include "cpu/support/scratch.h"

namespace jaxconv::cpu {
namespace {

// What one stage does for one band.
struct Piece {
  Problem problem;
  int64_t first_input;  // pixels, counted over all samples
  int64_t first_output;
};

class Bands {
 public:
  explicit Bands(const Chain& chain)
      : chain_(chain),
        samples_(chain.stages.back().call.problem.batch),
        rows_(chain.stages.back().call.problem.axes[chain.axis].output),
        per_sample_(ceil_div(rows_, chain.band_rows)) {}

  int64_t count() const { return ceil_div(samples_, chain_.band_samples) * per_sample_; }
  int64_t per_sample() const { return per_sample_; }

  // Each stage gives the rows that the next one reads.
  std::vector<Piece> nth(int64_t band) const {
    const Range samples = nth_piece(band / per_sample_, chain_.band_samples, samples_);
    Range rows = nth_piece(band % per_sample_, chain_.band_rows, rows_);
    std::vector<Piece> pieces(chain_.stages.size());
    for (size_t i = pieces.size(); i-- > 0;) {
      Problem problem = chain_.stages[i].call.problem;
      Axis& axis = problem.axes[chain_.axis];
      const int64_t start = rows.begin * axis.stride - axis.pad;
      const int64_t end = start + (rows.size() - 1) * axis.stride + axis.reach() + 1;
      const Range read{std::max<int64_t>(start, 0),
                       per_sample_ == 1 ? axis.input : std::min(end, axis.input)};
      const auto first_pixel = [&](int64_t pixels, int64_t extent, int64_t row) {
        return (samples.begin * extent + row) * (pixels / samples_ / extent);
      };
      pieces[i].first_input = first_pixel(problem.input_pixels(), axis.input, read.begin);
      pieces[i].first_output = first_pixel(problem.output_pixels(), axis.output, rows.begin);
      problem.batch = samples.size();
      axis.input = read.size();
      axis.output = rows.size();
      axis.pad = read.begin - start;
      pieces[i].problem = problem;
      rows = read;
    }
    return pieces;
  }

 private:
  const Chain& chain_;
  int64_t samples_;
  int64_t rows_;
  int64_t per_sample_;
};

// The first, the middle and the last bands differ in shape, and each shape has a plan of its own.
// This holds a prepared filter for each stage and shape.
class Shapes {
 public:
  Shapes(const Chain& chain, const Bands& bands, const Pool& pool) {
    for (int64_t band = 0; band < bands.per_sample(); ++band) note(chain, bands.nth(band));
    note(chain, bands.nth(bands.count() - 1));
    parallel_for(pool, std::ssize(known_), [&](int64_t begin, int64_t end) {
      for (Shape& each : std::span(known_).subspan(begin, end - begin)) {
        if (!chain.stages[each.stage].pools) prepare_for(each, chain.stages[each.stage].call);
      }
    });
  }

  // Of a result between two stages.
  int64_t most_bytes() const { return most_bytes_; }

  std::span<const std::byte> form(size_t stage, const Problem& problem) const {
    const Shape& shape = *find(stage, problem);
    return {static_cast<const std::byte*>(shape.form.get()), shape.form_bytes};
  }

 private:
  struct Shape {
    size_t stage;
    Problem problem;
    Memory form = {};
    size_t form_bytes = 0;
  };

  std::vector<Shape>::const_iterator find(size_t stage, const Problem& problem) const {
    return std::ranges::find_if(
        known_, [&](const Shape& each) { return each.stage == stage && each.problem == problem; });
  }

  void note(const Chain& chain, const std::vector<Piece>& pieces) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Problem& problem = pieces[i].problem;
      if (find(i, problem) == known_.end()) known_.push_back({i, problem});
      if (i + 1 < chain.stages.size())
        most_bytes_ = std::max(most_bytes_, problem.y_size() * bytes_of(problem.type));
    }
  }

  static void prepare_for(Shape& shape, Call call) {
    call.problem = shape.problem;
    call.problem.is_prepared = true;
    const int64_t bytes = plan_for(call.problem, current_isa(), 1, "auto").prepared_bytes;
    shape.form = allocate(bytes);
    shape.form_bytes = bytes;
    prepare(call, "auto", {static_cast<std::byte*>(shape.form.get()), shape.form_bytes}, Pool{});
  }

  std::vector<Shape> known_;
  int64_t most_bytes_ = 0;
};

// For the pixels of a piece, whose sums are at `result`.
Program part_of(Program tail, const Piece& piece, void* result) {
  const int64_t sample = piece.first_output / tail.pixels;
  const int64_t pixel = piece.first_output % tail.pixels;
  for (Array& array : tail.arrays) {
    array.data = &array == &tail.arrays[tail.operands]
                     ? result
                     : static_cast<char*>(array.sample(sample)) +
                           pixel * array.pixel_pitch * bytes_of(array.type);
  }
  tail.pixels = std::min(tail.pixels, piece.problem.output_pixels());
  tail.samples = piece.problem.output_pixels() / tail.pixels;
  return tail;
}

void run_piece(const Stage& stage, const Piece& piece, std::span<const std::byte> form,
               const void* x, void* y) {
  const Problem& problem = piece.problem;
  if (stage.pools) {
    const Axis* const axes = problem.axes;
    return max_pool(
        {problem.type, problem.batch, problem.groups, {axes[0], axes[1], axes[2]}, x, nullptr, y},
        Pool{});
  }
  Call call{problem, x, stage.call.b, stage.call.epilogue};
  call.epilogue.result = y;
  const Program tail = stage.tail ? part_of(*stage.tail, piece, y) : Program{};
  if (stage.tail) call.epilogue.tail = &tail;
  adopt(call, form, "auto", 1);
  run(call, "auto", false, Pool{});
}

}  // namespace

void run_chain(const Chain& chain, const Pool& pool) {
  const Bands bands(chain);
  const Shapes shapes(chain, bands, pool);
  const Call& first = chain.stages.front().call;
  const Call& last = chain.stages.back().call;
  const int64_t input_bytes = first.problem.inputs() * bytes_of(first.problem.type);
  const int64_t output_bytes = last.problem.outputs() * bytes_of(last.epilogue.type);
  const int64_t pitch = round_up(shapes.most_bytes(), kLineBytes);
  share_out(pool, bands.count(), [&](const Share& share) {
    const Scratch<char> between(Use::kBands, 2 * pitch);
    share.for_each([&](int64_t band) {
      const std::vector<Piece> pieces = bands.nth(band);
      const void* x = static_cast<const char*>(first.a) + pieces.front().first_input * input_bytes;
      for (size_t i = 0; i < pieces.size(); ++i) {
        char* const y = i + 1 < pieces.size() ? between.data() + i % 2 * pitch
                                              : static_cast<char*>(last.epilogue.result) +
                                                    pieces[i].first_output * output_bytes;
        run_piece(chain.stages[i], pieces[i], shapes.form(i, pieces[i].problem), x, y);
        x = y;
      }
    });
  });
}

}  // namespace jaxconv::cpu
