"""Where XLA's own code is the faster, on the CPU.

Times are in nanoseconds on a Zen 3, and only their ratios count. benchmarks/small_programs.py
shows whether the estimates hold.
"""

import math
from typing import Any

from jax import lax

from jaxconv._core.program import Program
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import backends

_CALL = 8000  # for the call itself, and for the kernels into which it cuts a loop
_RESULT = 1.6  # for each element, which XLA would have handed to its neighbours in a register
_OUR_PRODUCT = 0.08
_LOOP_TERM = 0.33  # in XLA's own loops, with 256-bit vectors

_SMALL_LOOP_BYTES = 2048
_LEAST_PRODUCTS = 1000
_LEAST_POINTWISE_WEIGHTS = 17
_LEAST_ALONE = 4096  # values, below which a program's call costs more than it saves
_LEAST_SUMMED = 512  # likewise for a tail's sums

_FUSED_IN_A_LOOP = "in a loop, XLA fuses it with its neighbours, which is estimated to be faster"


def why_xla_is_faster(eqn: Any, setting: Setting) -> str | None:
    """Of a convolution or a pooling."""
    avals = [each.aval for each in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(each.size, int) for each in avals):
        return None
    if setting.is_in_loop and sum(a.size * a.dtype.itemsize for a in avals) <= _SMALL_LOOP_BYTES:
        return "XLA compiles so small a loop into one kernel"
    is_convolution = eqn.primitive is lax.conv_general_dilated_p
    return (_for_convolution if is_convolution else _for_pooling)(eqn, setting)


def _for_convolution(eqn: Any, setting: Setting) -> str | None:
    (_, w), y = (each.aval for each in eqn.invars), eqn.outvars[0].aval
    image, kernel, result = eqn.params["dimension_numbers"]
    products = y.size * w.size // max(w.shape[kernel[0]], 1)
    ours = products / math.prod(eqn.params["lhs_dilation"])
    if products < _LEAST_PRODUCTS:
        return "it takes less time than a call of a kernel"
    is_pointwise = w.size == w.shape[kernel[0]] * w.shape[kernel[1]]
    if is_pointwise and w.size < _LEAST_POINTWISE_WEIGHTS and w.shape[kernel[1]] > 1:
        return "XLA is faster at a matrix product with so few channels"

    # Only at the top of a program does XLA bring a convolution into the layout of its library.
    last = y.ndim - 1
    is_for_library = image[:2] == result[:2] == (0, last) and kernel[:2] == (last, last - 1)
    if setting.is_in_loop and not is_for_library and _loop(products) < _call(y.size, ours):
        return _FUSED_IN_A_LOOP
    return None


def _for_pooling(eqn: Any, setting: Setting) -> str | None:
    x, y, window = eqn.invars[-1].aval, eqn.outvars[0].aval, eqn.params["window_dimensions"]
    is_gradient = eqn.primitive is lax.select_and_scatter_add_p
    terms = (eqn.invars[0].aval if is_gradient else y).size * math.prod(window)
    if setting.is_in_loop and _loop(terms) < _CALL / 2:
        return _FUSED_IN_A_LOOP

    axes = [(size, n, out) for size, n, out in zip(x.shape, window, y.shape, strict=True) if n > 1]
    is_sum = eqn.primitive is lax.reduce_window_sum_p
    if all(size == n and out == 1 for size, n, out in axes) and (is_sum or window[-1] > 1):
        return "its window is the whole image, which XLA reduces as fast"
    if is_sum and all(size == 2 * n - 1 and out == n for size, n, out in axes):
        return "it has the shape of a whole image's gradient, which XLA turns into a broadcast"
    return None


def _loop(terms: float) -> float:
    return terms * _LOOP_TERM / (2 if backends.CPU.module.current_isa() == "avx512" else 1)


def _call(results: int, products: float) -> float:
    return _CALL + results * _RESULT + products * _OUR_PRODUCT


def pays_alone(program: Program) -> bool:
    """XLA has a good loop for one float32 result, but not for sums, 16 bits or several results."""
    is_narrow = any(dtype.itemsize == 2 for _, dtype in program.results)
    gains = _has_sums(program) or is_narrow or len(program.results) > 1
    return gains and math.prod(program.domain) >= _LEAST_ALONE


def pays_as_tail(program: Program) -> bool:
    return not _has_sums(program) or math.prod(program.domain) >= _LEAST_SUMMED


def _has_sums(program: Program) -> bool:
    return any(each.op.startswith("sum") for each in program.code)
