"""A convolution of a dilated input, as lax and Flax define it, without inserting any zeros."""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxconv._api.arrays import as_array
from jaxconv._api.conv import convolve
from jaxconv._compat import max_dim
from jaxconv._core.problem import Pads, Pass, Shape, window


def dilated_conv(
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Any,
    *,
    input_dilation: tuple[int, ...],
    stride: tuple[int, ...],
    padding: Pads,
    dilation: tuple[int, ...],
    groups: int,
    flip: bool = False,
    is_gradient: bool = False,
    transposed_filter: bool = False,
    **options: Any,
) -> Array:
    """`conv` with channels last, after `input_dilation - 1` zeros go between x's pixels.

    If it `is_gradient`, w is a transposed filter, and it runs as that filter's own gradient would.
    `transposed_filter` says that w was made from an array with its outputs before its inputs.
    """
    options |= {"dilation": dilation, "groups": groups}
    options = {"padding_mode": "zeros", "layout": "channels_last"} | options
    is_strided = any(step > 1 for step in stride)
    if is_gradient and is_strided:  # as the transpose of the slice below
        gaps = [(0, 0, step - 1) for step in (1, *input_dilation, 1)]
        x, input_dilation = lax.pad(x, x.dtype.type(0), gaps), (1,) * len(stride)
    if all(step == 1 for step in input_dilation) and (is_strided or not is_gradient):
        options |= {"stride": stride, "padding": padding, "flip": flip}
        options["transposed_filter"] = transposed_filter
        return convolve(Pass.fprop, x, w, bias, residual, **options)

    pads, outputs = [], []
    windows = map(window, w.shape[:-2], dilation)
    sizes = x.shape[1 - w.ndim : -1]
    for size, step, extent, (low, high) in zip(
        sizes, input_dilation, windows, padding, strict=True
    ):
        output = max_dim(max_dim(window(size, step), 0) + low + high - extent + 1, 0)
        outputs.append(output)
        pads.append((extent - 1 - low, window(size, step) + low - output))
    adjoint = adjoint_filter(w, groups)
    options |= {"stride": input_dilation, "padding": pads, "flip": not flip}
    options["transposed_filter"] = not transposed_filter
    if not is_strided:
        return convolve(Pass.dgrad, x, adjoint, bias, residual, **options)

    # The kernel computes every position, and the stride then keeps some.
    steps = (*[1] * (x.ndim - len(stride) - 1), *stride, 1)
    if residual is not None:
        residual = _spread(
            as_array("residual", residual), steps, (*x.shape[: 1 - w.ndim], *outputs, w.shape[-1])
        )
    y = convolve(Pass.dgrad, x, adjoint, bias, residual, **options)
    return lax.slice(y, (0,) * y.ndim, y.shape, steps)


def _spread(residual: Array, steps: tuple[int, ...], shape: Shape) -> Array:
    """Puts it at the positions of an array of that shape which the steps keep."""
    kept = tuple(-(-size // step) for size, step in zip(shape, steps, strict=True))
    if residual.shape != kept:
        raise ValueError(f"residual must have shape {kept}, like the result; got {residual.shape}")
    config = [
        (0, size - max_dim(window(count, step), 0), step - 1)
        for size, count, step in zip(shape, kept, steps, strict=True)
    ]
    return lax.pad(residual, np.zeros((), residual.dtype), config)


def adjoint_filter(w: Array, groups: int) -> Array:
    """From [*kernel, C / groups, K] to [*kernel, K / groups, C]."""
    if groups == 1:
        return w.swapaxes(-1, -2)
    *kernel, inputs, outputs = w.shape
    w = w.reshape(*kernel, inputs, groups, outputs // groups).swapaxes(-1, -3)
    return w.reshape(*kernel, outputs // groups, groups * inputs)
