// Until tools/fit_costs.py has run on such a CPU. VNNI takes one instruction for a quad, as an FMA
// does for a float, where AVX2 takes several.
{"quads", kFprop, {0.67, 1.36, 11.21, 0.86, 2.04}},
#include "cpu/planning/rates_avx2.inc"
