"""Where XLA's own code is the faster, on the CPU.

Times are in nanoseconds on a Zen 3, and only their ratios count. The limits come from
benchmarks/odd_operations.py, and benchmarks/small_programs.py shows whether they hold in programs.
They err towards XLA.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxconv._core.operation import TYPES
from jaxconv._core.problem import permuted
from jaxconv._core.program import Program
from jaxconv._rewrite import equations, known
from jaxconv._rewrite.heads import convolution
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import backends

_CALL = 8000  # for the call itself, and for the kernels into which it cuts a loop
_RESULT = 1.6  # for each element, which XLA would have handed to its neighbours in a register
_OUR_PRODUCT = 0.08
_LOOP_TERM = 0.33  # in XLA's own loops, with 256-bit vectors

_SMALL_LOOP_BYTES = 2048
_LEAST_PRODUCTS = 1000
_LEAST_POOLED = 4096  # terms
_LEAST_ALONE = 4096  # values, below which a program's call costs more than it saves
_LEAST_SUMMED = 512  # likewise for a tail's sums
_LEAST_SUMMED_CHANNELS = 32
_LEAST_SAMPLE = 256  # values, for which a program sets up its operands and sums once
_FEW_SAMPLES = 64
_LEAST_PER_MODEL = 1 << 20  # products of a layer, below which groups share one set-up
_LEAST_UPSAMPLED = 320  # pixels, below which adding the weights takes longer than it saves
_LEAST_DENSE_ROWS = 24  # with fewer, packing the matrix takes longer than XLA's whole product
_LEAST_UNCOPIED = 1 << 14  # weights. Smaller layers may as well run both gradients at once.
_SMALL_MATRIX = 1 << 14
_LEAST_JOINED, _LEAST_JOINED_BYTES = 1 << 14, 32
_MOST_STREAMED_ROWS, _LEAST_STREAMED_COLUMNS, _LEAST_STREAMED_MATRIX = 2, 64, 1 << 17

_FEW_CHANNELS = 8
_SMALL_MATRIX_SIDE = 16  # up to which XLA has a loop of its own
_FEW_PIXELS = 1 << 15
_LONG_FILTER, _LONG_GROUPED_FILTER = 64, 2048  # taps
_SPREAD_CHANNELS = 4
_LITTLE_REUSE, _MUCH_REUSE = 1.7, 32
_SHORT_WINDOW, _SHORT_ROW, _SHORT_SIGNAL, _LONG_STRIDE = 5, 4, 128, 6  # of a pooling
_SHORT_SUM = 3

_FASTER_WITH_AVX512 = ("logistic", "tanh", "expm1")  # XLA's loops use half of each vector

_TOO_SMALL = "it takes less time than a call of a kernel"
_FUSED_IN_A_LOOP = "in a loop, XLA fuses it with its neighbours, which is estimated to be faster"


def why_xla_is_faster(eqn: Any, setting: Setting) -> str | None:
    """Of a convolution or a pooling."""
    avals = [each.aval for each in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(each.size, int) for each in avals):
        return None
    if any(each.size == 0 for each in avals):
        return _TOO_SMALL
    is_convolution = eqn.primitive is lax.conv_general_dilated_p
    if is_convolution and setting.devices > 1 and _may_be_partitioned_wrongly(eqn):
        return None
    if setting.is_in_loop and sum(a.size * a.dtype.itemsize for a in avals) <= _SMALL_LOOP_BYTES:
        return "XLA compiles so small a loop into one kernel"
    return (_for_convolution if is_convolution else _for_pooling)(eqn, setting)


def _may_be_partitioned_wrongly(eqn: Any) -> bool:
    """XLA gives wrong results for some shardings of groups, and of a filter larger than its image.

    Our calls may hand it such a sharding where stock JAX's own would not.
    """
    pixels, taps = (
        math.prod(permuted(each.aval.shape, axes[2:]))
        for each, axes in zip(eqn.invars, eqn.params["dimension_numbers"], strict=False)
    )
    return taps > pixels or _is_grouped(eqn)


def _is_grouped(eqn: Any) -> bool:
    return bool(eqn.params["feature_group_count"] * eqn.params["batch_group_count"] > 1)


class _Layer(NamedTuple):
    """The sizes of a convolution, or of the one whose gradient it is."""

    taps: int
    windows: int
    products: int  # without those of a gradient's padding
    reuse: float  # products for each element of the three arrays
    is_widening: bool  # whether it has more results than pixels, as a dgrad has

    @classmethod
    def of(cls, eqn: Any) -> "_Layer":
        x, w, y = avals = [each.aval for each in (*eqn.invars, *eqn.outvars)]
        axes = eqn.params["dimension_numbers"]
        pixels, terms, results = (
            math.prod(permuted(each.shape, own[2:])) for each, own in zip(avals, axes, strict=True)
        )
        is_wgrad = convolution.is_wgrad(w.shape, y.shape, eqn.params)
        taps, windows = (results, terms) if is_wgrad else (terms, min(pixels, results))
        products = y.size // results * w.shape[axes.rhs_spec[1]] * taps * windows
        reuse = products / (x.size + w.size + y.size)
        return cls(taps, windows, products, reuse, not is_wgrad and results > pixels)


def _for_convolution(eqn: Any, setting: Setting) -> str | None:
    w, y, layer = eqn.invars[1].aval, eqn.outvars[0].aval, _Layer.of(eqn)
    image, kernel, result = eqn.params["dimension_numbers"]
    outputs, inputs = permuted(w.shape, kernel[:2])
    products, last = y.size * w.size // outputs, y.ndim - 1
    is_pointwise = w.size == outputs * inputs
    if products < _LEAST_PRODUCTS or (is_pointwise and _loop(products) < _CALL):
        return _TOO_SMALL

    if setting.is_in_loop:
        # Only at the top of a program does XLA bring a convolution into the layout of its library.
        is_for_library = image[:2] == result[:2] == (0, last) and kernel[:2] == (last, last - 1)
        if not is_for_library and _loop(products) < _call(y.size, layer.products):
            return _FUSED_IN_A_LOOP
        is_matrix_product = 1 in (layer.taps, layer.windows)
        if is_matrix_product and (layer.reuse < _LITTLE_REUSE or _loop(products) < _CALL):
            return _FUSED_IN_A_LOOP

    is_grouped = _is_grouped(eqn)
    is_narrow = max(inputs, outputs) <= _FEW_CHANNELS or (inputs <= 2 and image[1] == last)
    is_narrow |= max(inputs, outputs + 1) <= _SMALL_MATRIX_SIDE and not is_grouped
    # XLA's product is slow to start, and only over many pixels does its loop make up for that.
    has_tiles = inputs >= _FEW_CHANNELS // 2 and outputs >= _FEW_CHANNELS and not is_grouped
    is_brief = has_tiles and image[1] == result[1] == last and y.size // outputs <= _FEW_PIXELS
    if is_pointwise and is_narrow and not is_brief:
        return "XLA is faster at a matrix product with so few channels"
    least_taps = _LONG_GROUPED_FILTER if is_grouped else _LONG_FILTER
    # Such a dgrad is mostly padding, which our kernels multiply unless there are many channels.
    spreads = outputs < _SPREAD_CHANNELS and layer.is_widening
    if layer.taps >= max(least_taps, 8 * layer.windows) and (layer.reuse < _MUCH_REUSE or spreads):
        return "XLA is as fast at a few windows of a long filter"
    return "XLA has a fast loop for a filter of two weights" if w.size == layer.taps == 2 else None


def _for_pooling(eqn: Any, setting: Setting) -> str | None:
    x, y = eqn.invars[-1].aval, eqn.outvars[0].aval
    window, strides = eqn.params["window_dimensions"], eqn.params["window_strides"]
    is_gradient = eqn.primitive is lax.select_and_scatter_add_p
    terms = (eqn.invars[0].aval if is_gradient else y).size * math.prod(window)
    if setting.is_in_loop and _loop(terms) < _CALL / 2:
        return _FUSED_IN_A_LOOP
    if terms < _LEAST_POOLED and not is_gradient:
        return _TOO_SMALL

    axes = [(size, n, out) for size, n, out in zip(x.shape, window, y.shape, strict=True) if n > 1]
    is_sum = eqn.primitive is lax.reduce_window_sum_p
    if all(size == n and out == 1 for size, n, out in axes) and (is_sum or window[-1] > 1):
        return "its window is the whole image, which XLA reduces as fast"
    if is_sum and all(size == 2 * n - 1 and out == n for size, n, out in axes):
        return "it has the shape of a whole image's gradient, which XLA turns into a broadcast"

    if is_gradient or max(eqn.params["base_dilation"]) > 1:  # XLA's loops for these are slow
        return None
    is_narrow = x.shape[-1] <= _FEW_CHANNELS and max(strides) > 1
    if (is_sum or is_narrow) and math.prod(window) <= _SHORT_WINDOW and terms > 1.4 * x.size:
        return "XLA is as fast at short windows that overlap"
    if is_sum and math.prod(window) <= _SHORT_SUM:
        return "XLA is as fast at adding so few pixels"
    short_row = _SHORT_SIGNAL if is_sum and len(axes) == 1 else _SHORT_ROW
    if window[-1] > 1 and (strides[-1] > _LONG_STRIDE or y.shape[-1] <= short_row):
        return "XLA is as fast where the windows along the last axis are few or far apart"
    return None


def _loop(terms: float) -> float:
    return terms * _LOOP_TERM / (2 if _has_avx512() else 1)


def _has_avx512() -> bool:
    return bool(backends.CPU.module.current_isa() == "avx512")


def _call(results: int, products: float) -> float:
    return _CALL + results * _RESULT + products * _OUR_PRODUCT


def replicates(models: int, layers: Sequence[Any]) -> bool:
    """Whether an ensemble with those convolutions is faster as replicas than as groups."""
    return sum(_Layer.of(each).products for each in layers) >= _LEAST_PER_MODEL * models * len(
        layers
    )


def folds_upsampling(pixels: int) -> bool:
    """Those of the small image, over the whole batch."""
    return pixels >= _LEAST_UPSAMPLED


def takes_dense(product: Any) -> bool:
    """Of a dense layer on an image, or its gradient."""
    image, other = (each.aval for each in product.invars)
    matrix = other if other.ndim == 2 else product.outvars[0].aval
    return bool(math.prod(image.shape[:-1]) >= _LEAST_DENSE_ROWS or matrix.size <= _SMALL_MATRIX)


def streams_dense(product: Any, setting: Setting) -> bool:
    """Of a dense layer on a few rows, which takes as long as reading its matrix."""
    rows, matrix = (each.aval for each in product.invars)
    is_large = matrix.size >= _LEAST_STREAMED_MATRIX and matrix.shape[1] >= _LEAST_STREAMED_COLUMNS
    has_few_rows = math.prod(rows.shape[:-1]) <= _MOST_STREAMED_ROWS
    return bool(is_large and has_few_rows and setting.devices == 1)


def joins_on_our_threads(eqn: Any) -> bool:
    """Of a concatenation between our kernels, whose parts are copied a vector at a time."""
    if not known.is_a(eqn, lax.concatenate_p) or not equations.has_known_shapes(eqn):
        return False
    result = eqn.outvars[0].aval
    if eqn.params["dimension"] != result.ndim - 1 or result.dtype.name not in TYPES:
        return False
    widths = [each.aval.shape[-1] * result.dtype.itemsize for each in eqn.invars]
    is_in_words = all(each % 4 == 0 for each in widths)
    return is_in_words and result.size >= _LEAST_JOINED and min(widths) >= _LEAST_JOINED_BYTES


def spares_a_copy(weights: int) -> bool:
    """Whether a wgrad should wait for its dgrad."""
    return weights >= _LEAST_UNCOPIED


def pays_alone(program: Program, is_contested: bool, links_kernels: bool) -> bool:
    """XLA has a good loop for one float32 result, but not for sums, 16 bits or several results.

    A program `is_contested` if a value would have to be stored for XLA's loop. If it
    `links_kernels`, our threads are awake, and each has its pixels in its own cache.
    """
    has_long_rows = program.domain.sizes[-1] >= _LEAST_SUMMED_CHANNELS
    quantises = any(dtype.kind in "iu" for _, dtype in program.results)
    gains = (
        is_contested
        or (
            links_kernels
            and (program.domain.sizes[-1] >= _FEW_CHANNELS or quantises)
            and math.prod(program.domain.shape) >= _LEAST_JOINED
        )
        or _has(program, "sum_pixels")
        or (_has(program, "sum_channels") and has_long_rows)
        or any(dtype.itemsize == 2 for _, dtype in program.results)
        or len(program.results) > 1
        or (_has_avx512() and any(_has(program, op) for op in _FASTER_WITH_AVX512))
    )
    is_large = math.prod(program.domain.shape) >= _LEAST_ALONE
    return gains and is_large and not _has_many_tiny_samples(program)


def pays_as_tail(program: Program) -> bool:
    has_sums = _has(program, "sum_pixels") or _has(program, "sum_channels")
    is_large = not has_sums or math.prod(program.domain.shape) >= _LEAST_SUMMED
    return is_large and not _has_many_tiny_samples(program)


def _has_many_tiny_samples(program: Program) -> bool:
    samples, pixels, channels = program.domain.sizes
    return samples > _FEW_SAMPLES and pixels * channels < _LEAST_SAMPLE


def _has(program: Program, op: str) -> bool:
    return any(each.op == op for each in program.code)
