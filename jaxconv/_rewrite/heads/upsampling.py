"""Folds a nearest-neighbour upsampling into the filter that follows it, in all three passes.

Repeating each pixel f times is a transposed convolution with a box of f ones. So a filter of k taps
after it is a transposed convolution of k + f - 1 taps, which needs fewer products, and the large
image is never stored.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.operation import TYPES
from jaxconv._core.problem import Shape, accumulator, permuted
from jaxconv._rewrite import choice, log
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.heads import convolution
from jaxconv._rewrite.heads.folding import Folded
from jaxconv._rewrite.heads.moves import Moves
from jaxconv._rewrite.heads.strides import Strides

_MOST_TAPS = 512  # The matrix that adds them grows with the square of their number.


class _Small(NamedTuple):
    array: Atom
    strides: Strides  # of the small image, in that array
    factors: tuple[int, ...]  # along the spatial axes


def folded(conv: Folded, moves: Moves, insists: bool) -> Folded | None:
    """If it `insists`, that is also done where it is not estimated to pay."""
    params, (x, w), y = conv.params, conv.inputs, conv.result.aval
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    is_wgrad = convolution.is_wgrad(w.aval.shape, y.shape, params)
    taps = permuted(y.shape, out_spec[2:]) if is_wgrad else permuted(w.aval.shape, rhs_spec[2:])
    if not _may_fold(conv) or math.prod(taps) > _MOST_TAPS:
        return None
    function: Callable[..., Array]
    if small := _smallest(moves.sources(x), spec := lhs_spec):
        rule, function = log.Rule.upsampling, _wgrad if is_wgrad else _fprop
        found = Folded([small.array, w], params, conv.result)
    elif not is_wgrad and convolution.is_dgrad(params):
        if not (small := _smallest(moves.totals(conv.result), spec := out_spec)):
            return None
        rule, function = log.Rule.upsampling_gradient, _dgrad
        found = Folded(conv.inputs, params | {"shape": small.array.aval.shape}, small.array)
    else:
        return None
    # A filter's gradient has the channels where lax has a batch.
    pixels = math.prod(small.strides.shape) // small.strides.shape[spec[0 if is_wgrad else 1]]
    if not (insists or _is_pointwise(taps, params) or choice.folds_upsampling(pixels)):
        return None
    log.note(rule)
    options = {"strides": small.strides, "factors": small.factors}
    return found._replace(params=found.params | options, function=function, saves_products=True)


def _may_fold(conv: Folded) -> bool:
    """The sums of weights are rounded to the operands' type, which a wider result would show."""
    params, x, y = conv.params, conv.inputs[0].aval, conv.result.aval
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    is_float = x.dtype == y.dtype and x.dtype.name in (*TYPES, "float64")
    is_exact = lax.Precision.HIGHEST in np.ravel(params["precision"] or ())
    return is_float and not is_exact and set(steps) == {1} and 0 not in (x.size, y.size)


def _smallest(candidates: Iterable[tuple[Atom, Strides]], spec: Sequence[int]) -> _Small | None:
    """The nearest of those that are repeated most, and only along spatial axes that they keep."""
    found = []
    for array, strides in candidates:
        if plain := strides.without_repeats():
            small, counts = plain
            keeps_axes = all(n > 1 for n, f in zip(small.shape, counts, strict=True) if f > 1)
            if permuted(counts, spec[:2]) == (1, 1) and max(counts) > 1 and keeps_axes:
                found.append(_Small(array, small, permuted(counts, spec[2:])))
    return max(found, key=lambda each: math.prod(each.factors), default=None)


def _fprop(x: Array, w: Array, *, strides: Strides, factors: Shape, **params: Any) -> Array:
    x, (_, rhs_spec, out_spec) = strides.read(x), params["dimension_numbers"]
    if _is_pointwise(permuted(w.shape, rhs_spec[2:]), params):
        y = convolution.convolve(x, w, **params)
        for axis, factor in zip(out_spec[2:], factors, strict=True):
            y = y.repeat(factor, axis)
        return y
    return convolution.convolve(x, _boxed(w, rhs_spec, factors), **_transposed(params, factors))


def _dgrad(
    dy: Array, w: Array, *, strides: Strides, factors: Shape, shape: Shape, **params: Any
) -> Array:
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    if _is_pointwise(permuted(w.shape, rhs_spec[2:]), params) and dy.dtype.itemsize > 2:
        dx = convolution.convolve(_pooled(dy, lhs_spec, factors), w, **params)
    else:
        params["window_strides"] = factors
        dx = convolution.convolve(dy, _boxed(w, rhs_spec, factors), **params)
    return strides.written(dx, shape)


def _wgrad(x: Array, dy: Array, *, strides: Strides, factors: Shape, **params: Any) -> Array:
    x, (lhs_spec, rhs_spec, out_spec) = strides.read(x), params["dimension_numbers"]
    large = np.multiply(permuted(x.shape, lhs_spec[2:]), factors)
    taps = large - permuted(dy.shape, rhs_spec[2:]) + 1
    if _is_pointwise(taps, params) and dy.dtype.itemsize > 2:
        return convolution.convolve(x, _pooled(dy, rhs_spec, factors), **params)
    params["preferred_element_type"] = accumulator(x.dtype)
    dw = convolution.convolve(x, dy, **_transposed(params, factors))
    wide_taps = permuted(dw.shape, out_spec[2:])
    return _along(out_spec[2:], dw, np.subtract(wide_taps, factors) + 1).astype(x.dtype)


def _is_pointwise(taps: Iterable[int], params: dict[str, Any]) -> bool:
    """Such a layer can run on the small image."""
    return set(taps) == {1} and not np.any(params["padding"])


def _transposed(params: dict[str, Any], factors: Shape) -> dict[str, Any]:
    axes = zip(params["padding"], factors, strict=True)
    padding = tuple((low + factor - 1, high + factor - 1) for (low, high), factor in axes)
    return params | {"lhs_dilation": factors, "padding": padding}


def _boxed(w: Array, spec: Sequence[int], factors: Shape) -> Array:
    """Each weight of the result is the sum of those that meet one pixel."""
    taps = permuted(w.shape, spec[2:])
    return _along(spec[2:], w, np.add(taps, factors) - 1).astype(w.dtype)


def _along(axes: Sequence[int], w: Array, new: Iterable[int]) -> Array:
    """Moving sums that take those axes to new sizes, longer or shorter.

    As one matrix product they take a single pass over the filter, which XLA's loops do not.
    """
    dtype, rank = accumulator(w.dtype), len(axes)
    old, new = permuted(w.shape, axes), tuple(map(int, new))
    places = [lax.broadcasted_iota(np.int32, (*new, *old), axis) for axis in range(2 * rank)]
    meet = (
        (a - b >= min(m - n, 0)) & (a - b <= max(m - n, 0))
        for a, b, m, n in zip(places, places[rank:], new, old, strict=False)
    )
    matrix = functools.reduce(jnp.logical_and, meet).astype(dtype)
    summed = tuple(range(rank, 2 * rank)), tuple(axes)
    sums = lax.dot_general(matrix, w.astype(dtype), (summed, ((), ())), lax.Precision.HIGHEST)
    return jnp.moveaxis(sums, range(rank), axes)


def _pooled(dy: Array, spec: Sequence[int], factors: Shape) -> Array:
    for axis, factor in zip(spec[2:], factors, strict=True):
        phases = (lax.slice_in_dim(dy, i, None, factor, axis) for i in range(factor))
        dy = functools.reduce(jnp.add, phases)
    return dy
