"""Runs a filter along one axis of the user's array, with no transposes.

`vmap(jnp.convolve)` takes lines along the last axis, so its users move the axis there and back. In
the array as it lies, that is a depthwise convolution whose channels are all the later axes.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core.problem import inverse
from jaxconv._rewrite import log
from jaxconv._rewrite.heads import convolution
from jaxconv._rewrite.heads.folding import Folded
from jaxconv._rewrite.heads.moves import Moves
from jaxconv._rewrite.heads.strides import Digit, Strides

# Fewer do not fill a vector, so they become pixels, and the filter is dilated by their number.
_LEAST_CHANNELS = 16


def folded(conv: Folded, moves: Moves) -> Folded | None:
    (x, w), params = conv.inputs, conv.params
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    if x.aval.ndim != 3 or w.aval.size != w.aval.shape[rhs_spec[2]] or not conv.result.aval.size:
        return None
    if convolution.is_wgrad(w.aval.shape, conv.result.aval.shape, params):
        return None
    for source, strides in moves.sources(x):
        lines = strides.transposed(lhs_spec)
        if not all(each.stride for each in lines.digits) or len(lines.axes[2]) != 1:
            return None
        if lines.axes[2][0].stride > 1:
            log.note(log.Rule.separable)
            result, strides = _destination(conv, lines, moves)
            options = {"line": lines.axes[2][0], "result": strides}
            return Folded([source, w], params | options, result, _along_an_axis)
    return None


def _destination(conv: Folded, lines: Strides, moves: Moves) -> tuple[Var, Strides]:
    """The result once its axis has been moved back, with its strides in what the kernel writes.

    `lines` has the strides of [batch, 1, steps] in the source.
    """
    out_spec = conv.params["dimension_numbers"].out_spec
    (batch, _, ((steps, channels),)), count = lines.axes, conv.result.aval.shape[out_spec[2]]
    outer = (Digit(n, s // steps * count) if s > channels else Digit(n, s) for n, s in batch)
    own = Strides.made([outer, (), [Digit(count, channels)]]).transposed(inverse(out_spec))
    later = moves.destinations(conv.result, own)
    return next(((v, s) for v, s in later if s == Strides.of(s.shape)), (conv.result, own))


def _along_an_axis(x: Array, w: Array, *, line: Digit, result: Strides, **params: Any) -> Array:
    steps, channels = line
    spacings = *params["window_strides"], *params["lhs_dilation"]
    if channels < _LEAST_CHANNELS and spacings == (1, 1) and "padding_mode" not in params:
        ((low, high),), (dilation,) = params["padding"], params["rhs_dilation"]
        params |= {
            "padding": ((low * channels, high * channels),),
            "rhs_dilation": (dilation * channels,),
        }
        steps, channels = steps * channels, 1
    taps = jnp.broadcast_to(w.reshape(-1, 1, 1), (w.size, 1, channels))
    numbers = lax.ConvDimensionNumbers((0, 2, 1), (2, 1, 0), (0, 2, 1))
    params |= {"dimension_numbers": numbers, "feature_group_count": channels}
    return result.read(convolution.convolve(x.reshape(-1, steps, channels), taps, **params))
