"""The oracle: the three passes as plain float64 NumPy sums, one tap at a time.

It shares no code with jaxconv, and does not use lax, which is wrong for some negative paddings.
Arrays are [batch, *spatial, channels], and filters [*kernel, channels / groups, outputs].
"""

import dataclasses
import math

import numpy as np

NUMPY_MODES = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


@dataclasses.dataclass(frozen=True)
class Geometry:
    stride: tuple
    dilation: tuple
    pads: tuple
    groups: int = 1
    padding_mode: str = "zeros"
    flip: bool = False


def named_pads(name, size, window, stride):
    if name in ("VALID", "CAUSAL"):
        return (window - 1 if name == "CAUSAL" else 0), 0
    total = max((math.ceil(size / stride) - 1) * stride + window - size, 0)
    low = total // 2 if name == "SAME" else total - total // 2
    return low, total - low


def output_sizes(sizes, kernel, geometry):
    return tuple(
        len(range(0, size + low + high - (k - 1) * d, s))
        for size, k, s, d, (low, high) in zip(
            sizes, kernel, geometry.stride, geometry.dilation, geometry.pads, strict=True
        )
    )


def _sources(size, low, high, mode):
    """For each place along the padded axis, the pixel that it shows, or -1 for a zero."""
    widths = max(low, 0), max(high, 0)
    if mode == "zeros":
        padded = np.pad(np.arange(size), widths, constant_values=-1)
    else:
        padded = np.pad(np.arange(size), widths, NUMPY_MODES[mode])
    return padded[max(-low, 0) : len(padded) - max(-high, 0)]


def _pairs(sizes, outputs, kernel, geometry):
    """Yields each tap of w, with the indices of the pixels of x and of y that it connects."""
    sources = [
        _sources(size, *pair, geometry.padding_mode)
        for size, pair in zip(sizes, geometry.pads, strict=True)
    ]
    for tap in np.ndindex(*kernel):
        in_x, in_y = [], []
        for axis, source in enumerate(sources):
            place = tap[axis] * geometry.dilation[axis]
            pixels = source[place :: geometry.stride[axis]][: outputs[axis]]
            in_x.append(pixels[pixels >= 0])
            in_y.append(np.flatnonzero(pixels >= 0))
        if geometry.flip:
            tap = tuple(k - 1 - t for k, t in zip(kernel, tap, strict=True))
        yield tap, (slice(None), *np.ix_(*in_x)), (slice(None), *np.ix_(*in_y))


def _grouped(array, groups):
    array = np.asarray(array).astype(np.float64)
    return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)


def _merged(array):
    return array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])


def fprop(x, w, geometry, outputs=None):
    sizes, kernel = x.shape[1:-1], w.shape[:-2]
    outputs = outputs or output_sizes(sizes, kernel, geometry)
    x, w = _grouped(x, geometry.groups), _grouped(w, geometry.groups)
    y = np.zeros((len(x), *outputs, *w.shape[-2:]))
    for tap, in_x, in_y in _pairs(sizes, outputs, kernel, geometry):
        y[in_y] += np.einsum("...gc,cgk->...gk", x[in_x], w[tap])
    return _merged(y)


def dgrad(dy, w, x_shape, geometry):
    outputs, kernel = dy.shape[1:-1], w.shape[:-2]
    dy, w = _grouped(dy, geometry.groups), _grouped(w, geometry.groups)
    dx = _grouped(np.zeros(x_shape), geometry.groups)
    for tap, in_x, in_y in _pairs(x_shape[1:-1], outputs, kernel, geometry):
        np.add.at(dx, in_x, np.einsum("...gk,cgk->...gc", dy[in_y], w[tap]))
    return _merged(dx)


def wgrad(x, dy, w_shape, geometry):
    pairs = _pairs(x.shape[1:-1], dy.shape[1:-1], w_shape[:-2], geometry)
    x, dy = _grouped(x, geometry.groups), _grouped(dy, geometry.groups)
    dw = _grouped(np.zeros(w_shape), geometry.groups)
    pixel_axes = "nabdefhi"[: x.ndim - 2]
    for tap, in_x, in_y in pairs:
        dw[tap] = np.einsum(f"{pixel_axes}gc,{pixel_axes}gk->cgk", x[in_x], dy[in_y])
    return _merged(dw)


def activate(name, z):
    if name == "relu":
        return np.maximum(z, 0)
    if name == "silu":
        return z * (1 + np.tanh(z / 2)) / 2
    if name == "gelu":
        return z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2
    return z
