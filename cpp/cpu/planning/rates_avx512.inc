// Until tools/fit_costs.py has run on such a CPU.
#include "cpu/planning/rates_avx2.inc"
