// A program that follows no pass. Its pieces are bands of pixels, which go by the shape alone.
#include <numeric>

#include "cpu/algorithms/operations.h"
#include "cpu/algorithms/program/runner.h"

namespace jaxconv::cpu {

void run_program(const Program& program, const Pool& pool) {
  // A small image still has a few bands for each thread. All but its last are whole units.
  const int64_t values = std::clamp<int64_t>(program.size() / 16, 1 << 12, 1 << 15);
  const int64_t unit = kStripUnit / std::gcd(kStripUnit, program.channels);
  const int64_t height =
      round_up(even_piece(program.pixels, ceil_div(values, program.channels)), unit);
  const int64_t bands = ceil_div(program.pixels, height);
  const int64_t work = program.size() * std::max<int64_t>(std::ssize(program.code), 8) / 8;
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
