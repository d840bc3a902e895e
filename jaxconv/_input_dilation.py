"""A convolution of a dilated input, as lax and Flax define it, without inserting any zeros."""

from typing import Any

from jax import Array, lax

from jaxconv._arguments import Pads
from jaxconv._conv import conv, conv_transpose
from jaxconv._problem import window


def dilated_conv(
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    input_dilation: tuple[int, ...],
    stride: tuple[int, ...],
    padding: Pads,
    dilation: tuple[int, ...],
    groups: int,
    **options: Any,
) -> Array:
    """`conv` with channels last, after `input_dilation - 1` zeros go between x's pixels."""
    options |= {"dilation": dilation, "groups": groups}
    if all(step == 1 for step in input_dilation):
        return conv(x, w, bias, stride=stride, padding=padding, **options)

    pads = []
    windows = map(window, w.shape[:-2], dilation)
    sizes = x.shape[1 - w.ndim : -1]
    for size, step, extent, (low, high) in zip(
        sizes, input_dilation, windows, padding, strict=True
    ):
        output = max(max(window(size, step), 0) + low + high - extent + 1, 0)
        pads.append((extent - 1 - low, window(size, step) + low - output))
    adjoint = adjoint_filter(w, groups)
    y = conv_transpose(x, adjoint, bias, stride=input_dilation, padding=pads, flip=True, **options)
    if all(step == 1 for step in stride):
        return y
    batch = (1,) * (y.ndim - len(stride) - 1)
    return lax.slice(y, (0,) * y.ndim, y.shape, (*batch, *stride, 1))


def adjoint_filter(w: Array, groups: int) -> Array:
    """From [*kernel, C / groups, K] to [*kernel, K / groups, C]."""
    *kernel, inputs, outputs = w.shape
    w = w.reshape(*kernel, inputs, groups, outputs // groups).swapaxes(-1, -3)
    return w.reshape(*kernel, outputs // groups, groups * inputs)
