// The vectorised leaves of the CPU back end. Each instruction set fills one table of them.
//
// Only plain data crosses this header: an inline function used on both sides could be linked in
// its AVX-512 form and run on a CPU without it.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/rescaling.h"

namespace jaxconv::cpu {

// What the lanes of a vector hold.
enum class Lanes : uint8_t {
  kOutputs,    // result channels of one group, all fed by one broadcast value
  kGroups,     // result channels of many groups, each fed by its own value
  kReduction,  // terms of one sum, added across lanes at the end
  kPositions,  // neighbours along a row, all fed by one broadcast weight
  kPacked,     // like kOutputs, but each element of a and b is two bfloat16 terms, or four int8
};

static constexpr bool broadcasts(Lanes lanes) {
  return lanes == Lanes::kOutputs || lanes == Lanes::kPacked;
}

inline constexpr int kLaneKinds = 5;
inline constexpr int kMaxRows = 8;  // each takes a general register
inline constexpr int kMaxVectors = 4;
inline constexpr int kMaxVectorBytes = 64;
inline constexpr int kMaxTileBytes = kMaxRows * kMaxVectors * kMaxVectorBytes;

// The sums, one row of b and one value of a all stay in registers.
static constexpr int max_rows(int registers, int vectors) {
  const int rows = (registers - vectors - 1) / vectors;
  return rows < kMaxRows ? rows : kMaxRows;
}

// Whether a tile can apply the epilogue itself, while its sums are in registers. Only some add c.
static constexpr bool fits_a_tile(const Epilogue& epilogue) {
  using enum Activation;
  const Activation activation = epilogue.activation;
  return epilogue.alpha == 1 && (!epilogue.c || epilogue.beta == 1) &&
         (activation == kNone || activation == kRelu || activation == kRelu6 ||
          activation == kLeakyRelu);
}

// What the epilogue has for each result channel, from some channel on. Any may be null.
template <class Acc>
struct PerChannel {
  const Acc* scale = nullptr;
  const Acc* bias = nullptr;
  const Acc* centre = nullptr;
  // For int32 sums whose result has another type. Each of its factors has values, which fill a
  // panel if their pitch is 0.
  const Rescaling* rescaling = nullptr;
  int64_t first = 0;  // channel of those
};

inline constexpr int kPrefetchBytes = 256;

// Memory to fetch while a tile runs, that much of it every `period` steps. More would stall it.
struct Prefetches {
  const char* const* pieces;
  int64_t count;
  int64_t period;
};

// sums[m][n] = sum over s < depth of A(a + rows[m] + steps[s], n) * b[s][n]
//
// b[s][n] is vector n at b + s * b_pitch, or for kPositions element n there, broadcast. A(p, n) is
// *p broadcast for kOutputs and kPacked, vector n at p for kGroups, and else the vector at p.
// sums[m][n] is a vector too, or for kReduction the sum of its lanes.
template <class Acc>
struct Tile {
  const Acc* a;
  const int64_t* rows;
  const int64_t* steps;
  int64_t depth;
  const Acc* b;
  int64_t b_pitch;
  Prefetches ahead;
  Acc* sums;
  bool resume;  // add what `sums` holds

  // If set, row m goes to result + result_rows[m], through `per_channel` and the activation,
  // instead of to `sums`. For kPositions its vectors land `plane_pitch` apart.
  void* result;
  const Acc* residual;  // for kOutputs, if set: added before the activation, from the same offsets
  bool rounds;          // to bfloat16, on a CPU with pairs
  const int64_t* result_rows;
  int64_t plane_pitch;
  PerChannel<Acc> per_channel;
  Activation activation;
  Acc leak = static_cast<Acc>(kUsualLeak);

  int64_t missing_lanes = 0;  // that the result's last vector lacks, where `masks_lanes`

  // A short sum takes no longer than a call does, so tiles share one. This many follow each other
  // in `rows`, `result_rows` and `sums`.
  int64_t tiles = 1;
  // Where the lanes broadcast, each has this many panels, which are neighbours in the result.
  int64_t panels = 1;
  int64_t panel_pitch = 0;  // in b
  int64_t sums_pitch = 0;
};

// A panel of few columns would leave lanes empty, or spend a load on each multiply-add. A *halved*
// tile takes two steps at once, which are neighbours in a. Each vector then has half as many
// columns, with a lane for either step. Two rows of b hold such vectors, and all else is as in
// `Tile`.
inline constexpr int kMaxHalves = 3;

static constexpr bool has_halved_tiles(int64_t lanes) { return lanes >= 16; }

inline constexpr int kAmxSide = 16;  // rows of a register, and steps of one instruction
inline constexpr int kAmxStrips = 2;
inline constexpr int kAmxVectors = 2;

// The rows of a tile on AMX. Each strip has 16 slots, `pitch` apart, and not all need to be rows.
struct Strips {
  int count;
  int64_t starts[kAmxStrips];
  int64_t pitch;
  int64_t rows;
  uint8_t slots[kAmxStrips * kAmxSide];  // of each row
};

template <class Acc>
struct AmxKernels {
  void (*configure)();  // for this thread, before the others
  void (*release)();

  // As for Lanes::kPacked, by the strips less one and the vectors less one. The steps come in runs
  // of 16 neighbours, int8 terms count as they are, and the result always goes to `sums`.
  void (*multiply[kAmxStrips][kAmxVectors])(const Tile<Acc>&, const Strips&);

  // strip[m][s] = source[steps[s] + m], for 16 rows that are filled up with zeros to whole runs.
  void (*transpose_strip)(const Acc* source, const int64_t* steps, int64_t depth, Acc* strip);
};

// c[m * c_pitch + n] = sum over s < depth of a[m * a_pitch + s * a_step] * b[s * b_pitch + n]
//
// n covers the kernel's vectors, and m covers `tiles` times its rows.
template <class Acc>
struct Product {
  const Acc* a;
  int64_t a_pitch;
  int64_t a_step;
  const Acc* b;
  int64_t b_pitch;
  Acc* c;
  int64_t c_pitch;
  int64_t depth;
  int64_t tiles;
  bool resume;                  // add what `c` holds
  const char* ahead = nullptr;  // if set, memory to fetch meanwhile,
  int64_t ahead_step = 0;       // at this many bytes for each step of a tile
};

// Winograd's F(m, r) computes m outputs of a filter of r taps from products at m + r - 1 points.
inline constexpr int kMaxWinogradTile = 4;
inline constexpr int kMaxWinogradPoints = 6;  // more would magnify rounding errors too much

enum class Matrix : uint8_t {
  kSourceToPoints,
  kFilterToPoints,
  kPointsToTarget,
  kTargetToPoints,  // these two serve wgrad, and are the transposes of the two before
  kPointsToFilter,
};

inline constexpr int kMatrices = 5;

// The rows first, first + step and so on, of an axis that has `extent` of them.
struct Comb {
  int64_t first;
  int64_t step;
  int64_t extent;
};

// Applies a matrix along the middle axis of rows indexed [outer][input][inner], giving rows indexed
// [outer][output][inner]. Each row has `columns` elements, in whole vectors.
template <class Acc>
struct Transform {
  const void* const* sources;
  bool is_bfloat16;  // instead of Acc. Only the matrices that read images take that.
  int64_t shift;     // the first column of `sources`
  Acc* target;
  int64_t target_pitch;
  int64_t outer;
  int64_t inner;
  int64_t columns;
  Comb inputs;
  Comb outputs;
  bool adds;  // to what the target holds. Only kPointsToTarget can.
};

// Sets weights[r * weights_pitch + c] to the sum over the planes of the magnitudes of
// values[plane * plane_pitch + r * columns + c]. It adds those sums to totals[c], and keeps the
// greatest magnitude in largest[c]. The columns are whole vectors.
template <class Acc>
struct Weighing {
  const Acc* values;
  int64_t planes;
  int64_t plane_pitch;
  int64_t rows;
  int64_t columns;
  Acc* weights;
  int64_t weights_pitch;
  Acc* totals;
  Acc* largest;
};

// Row r has the shares weights[r * pitch + c] * scales[c], in the columns whose scale is not zero.
// Sets least[r], total[r] and most[r] to their least, their sum and their greatest. The columns are
// whole vectors.
template <class Acc>
struct Shares {
  const Acc* weights;
  int64_t pitch;
  int64_t rows;
  int64_t columns;
  const Acc* scales;
  Acc* least;
  Acc* total;
  Acc* most;
};

// Whether dot(rows[r], row_weights) >= dot(bound, bound_weights) for each of the rows, which are
// `pitch` apart. The columns are whole vectors.
template <class Acc>
struct Comparison {
  const Acc* rows;
  int64_t count;
  int64_t pitch;
  int64_t columns;
  const Acc* row_weights;
  const Acc* bound;
  const Acc* bound_weights;
};

// Matches unfolded[r * unfolded_pitch + k * length + i] with halo[rows[r] + runs[k] + i], for i <
// length. Both may be touched up to a vector past their ends.
template <class Acc>
struct Windows {
  Acc* halo;
  Acc* unfolded;
  int64_t unfolded_pitch;
  const int64_t* rows;
  int64_t row_count;
  const int64_t* runs;
  int64_t run_count;
  int64_t length;
};

inline constexpr int kMinSlidingRows = 5;
inline constexpr int kMaxSegmentTaps = 7;

// Neighbouring taps along a row. pixels[i] points to the channels of the i-th source pixel.
struct Segment {
  const void* const* pixels;
  int64_t tap;  // the first one's number in the filter
  int64_t taps;
  int64_t begin;  // windows that start outside [begin, end) hold only padding
  int64_t end;
};

// Memory to prefetch, `bytes` of it for each vector of channels.
struct Stream {
  const char* start;
  int64_t bytes;
  int64_t tile_bytes;
};

// target[m][c] = sum over segments and their taps t of pixels[at + m * stride + t][c] *
// filter[t][c]
//
// for m < positions, through `per_channel` and the activation, or without them to `sums` if that is
// set. The gradient's kernel reads `target`, and adds the same terms' derivatives to `filter`.
//
// Groups of several channels take that many turns, each with a filter of its own. Before each, the
// sums move down one lane within their group, so that they meet all of its source channels.
//
// A kernel for two lines loads each source row once for both. The segments from `lower_begin` on
// also serve the lower line, with earlier taps, and those from `upper_end` on serve only that.
//
// With dot products of bytes, a segment stands for *four rows* of taps, and each lane of a weight
// holds those of one column. All segments then serve both lines, which have a filter each. The
// last vector of a turn is what the sums start from.
template <class Acc>
struct Sweep {
  const Segment* segments;
  const Segment* segments_end;
  int64_t at;
  int64_t positions;
  int64_t tiles;     // of that many, which follow each other. The gradient takes one.
  int64_t channels;  // at least one vector; the last vector overlaps the one before
  int64_t turns;     // a power of two
  Acc* filter;       // [vector][turn][tap][lane]
  int64_t turn_pitch;
  void* target;
  Acc* sums;
  int64_t target_pitch;
  PerChannel<Acc> per_channel;
  Activation activation;
  Acc leak;
  bool has_pairs;  // as the CPU has
  const Stream* streams;
  int stream_count;

  int lines;
  const Segment* lower_begin;
  const Segment* upper_end;
  int64_t lower_taps;  // how much earlier
  int64_t line_pitch;  // in the target

  int64_t row_slots;     // with four rows, from the `pixels` of one to those of the next
  int32_t flipped_bits;  // of their bytes
};

// Makes the filter for a Sweep with four rows. Word i of a channel holds its weights from the four
// `taps` that begin at 4 * i.
struct RowPacking {
  const void* const* taps;
  int64_t words;
  int64_t line_words;  // those of the first line
  int64_t channels;    // as in Sweep
  int32_t* target;
};

// Tables go by the operands' type: the accumulator's, bfloat16 or float16. Those for integers go by
// how they read bytes.
enum class Bytes : uint8_t { kSigned, kUnsigned, kFourRows };

static constexpr int type_index(DType type) {
  return type == DType::kBFloat16 ? 1 : type == DType::kFloat16 ? 2 : 0;
}

// By the type, the stride less one, and the rows.
template <class Acc>
using SlidingTable = void (*[3][2][kMaxRows + 1])(const Sweep<Acc>&);

// With tiles of two lines, the sums, a row of taps for each line and a pixel all stay in registers.
inline constexpr int kMinTwoLineRows = 7;

static constexpr bool has_two_line_tile(int registers, int64_t stride, int64_t taps,
                                        bool has_four_rows) {
  if (2 * (kMaxRows + taps) >= registers) return false;
  if (has_four_rows) return stride == 1 && (taps == 3 || taps == 5);
  return taps == 3 || taps == 5 || (taps == 7 && stride == 1);
}

inline constexpr int kMaxCombined = 4;

// sums[c] = sum over the kernel's terms i of factors[i] * rows[i][c]
//
// The rows have the operands' type. `sums` is written in whole vectors.
template <class Acc>
struct Combination {
  Acc factors[kMaxCombined];
  const void* rows[kMaxCombined];
  int64_t columns;
  Acc* sums;
  bool resume;  // add what `sums` holds
};

// target[r * target_pitch + c] = source[first + r * row_pitch + column(c)], widened, where
// column(c) is picks[c] or else c * column_pitch. Columns from `columns` to `padded_columns` become
// zero.
template <class Acc>
struct Copy {
  const void* source;
  DType type;
  int64_t first;
  int64_t row_pitch;
  int64_t column_pitch;
  const int64_t* picks;
  Acc* target;
  int64_t target_pitch;
  int64_t rows;
  int64_t columns;
  int64_t padded_columns;
};

// Each row of the source has `count` runs of bytes, which begin `stride` bytes apart. Each becomes
// `pitch` words that end in zeros. Neither a run nor those words may be longer than a vector, and
// the source must be readable for two vectors past its end.
template <class Acc>
struct Spreading {
  const int8_t* source;
  int64_t source_pitch;
  Acc* target;
  int64_t target_pitch;
  int64_t rows;
  int64_t count;
  int64_t bytes;
  int64_t stride;
  int64_t pitch;
};

// result[first + result_rows[r] + c] = epilogue(sums[r * sums_pitch + c]). `sums` and `per_channel`
// go by c, and must be readable up to a vector past their ends.
template <class Acc>
struct Store {
  const Epilogue* epilogue;
  const Acc* sums;
  int64_t sums_pitch;
  PerChannel<Acc> per_channel;
  int64_t first;
  const int64_t* result_rows;
  int64_t rows;
  int64_t columns;
};

template <class Acc>
struct Kernels {
  void (*multiply[kLaneKinds][kMaxVectors + 1][kMaxRows + 1])(const Tile<Acc>&);
  // By whether the terms are packed, the halves of a vector that the columns take, and the rows.
  void (*multiply_halved[2][kMaxHalves + 1][kMaxRows + 1])(const Tile<Acc>&);
  void (*product[kMaxVectors + 1][kMaxRows + 1])(const Product<Acc>&);
  // By the matrix, m and r.
  void (*transform[kMatrices][kMaxWinogradTile + 1][kMaxWinogradPoints + 1])(const Transform<Acc>&);
  // The greatest magnitude in these rows, or NaN if they hold one. It writes that of each column to
  // `by_column`, and reads and writes whole vectors. The second is for rows of bfloat16.
  Acc (*largest[2])(const void* const* rows, int64_t count, int64_t first, int64_t columns,
                    Acc* by_column);
  void (*weigh)(const Weighing<Acc>&);
  void (*find_shares)(const Shares<Acc>&);
  bool (*outweighs)(const Comparison<Acc>&);
  SlidingTable<Acc> sliding;
  SlidingTable<Acc> sliding_gradient;
  SlidingTable<Acc> sliding_two_lines[kMaxSegmentTaps / 2];  // by half the taps of a row, less one
  void (*pack_rows)(const RowPacking&);
  // By the type and the terms.
  void (*combine[3][kMaxCombined + 1])(const Combination<Acc>&);
  void (*im2col)(const Windows<Acc>&);  // unfolds the halo
  void (*col2im)(const Windows<Acc>&);  // adds to the halo
  void (*copy)(const Copy<Acc>&);
  void (*apply_epilogue)(const Store<Acc>&);
  void (*add)(const Acc* terms, Acc* sums, int64_t count);      // whole vectors
  void (*flip_bits)(Acc* values, int64_t count, int32_t mask);  // of integers
  void (*sum_columns)(const int8_t* first, int64_t pitch, int64_t rows, int64_t columns, Acc* sums);

  // Makes elements for Lanes::kPacked, in whole vectors: moves the terms of `packed` down by one,
  // and puts the widened `terms` on top. A bfloat16 that was widened is on top already.
  void (*push_terms)(const Acc* terms, Acc* packed, int64_t count);
  void (*spread_runs)(const Spreading<Acc>&);
  // If set, the tiles of Lanes::kPositions multiply both 16-bit halves of an integer, and add the
  // products. This gives each value the next one as its upper half, in whole vectors.
  void (*pair_neighbours)(Acc* values, int64_t count);
  bool offsets_bytes;  // whether a tile counts the packed int8 terms of a as 128 more than they are
  bool masks_lanes;    // whether a tile that broadcasts can store a part of its last vector

  AmxKernels<Acc> amx;
};

struct KernelSet {
  int vector_bytes;
  int registers;
  Kernels<float> float32;
  Kernels<double> float64;
  Kernels<int32_t> int32;
};

}  // namespace jaxconv::cpu
