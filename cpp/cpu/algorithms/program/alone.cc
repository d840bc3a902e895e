// A program that follows no pass. Its pieces are bands of pixels, which go by the shape alone.
#include "cpu/algorithms/operations.h"
#include "cpu/algorithms/program/runner.h"

namespace jaxconv::cpu {

void run_program(const Program& program, const Pool& pool) {
  constexpr int64_t kBandValues = 1 << 15;
  const int64_t height = round_up(ceil_div(kBandValues, program.channels), 32);
  const int64_t bands = ceil_div(program.pixels, height);
  const int64_t work = program.size() * std::ssize(program.code) / 8;
  const Ledger ledger(&program, pool);
  share_out(pool.for_streaming(work), program.samples * bands, [&](const Share& share) {
    Runner runner(ledger, share);
    share.for_each([&](int64_t band) {
      const Range pixels = nth_piece(band % bands, height, program.pixels);
      runner.start(band, {0, program.channels});
      runner.add((band / bands * program.pixels + pixels.begin) * program.channels, pixels.size());
      runner.finish();
    });
  });
  ledger.close();
}

}  // namespace jaxconv::cpu
