"""The oracle: the three passes as plain float64 NumPy sums, one tap at a time.

It shares no code with the kernels, and does not use lax, which is wrong for some negative paddings.
Arrays are [batch, *spatial, channels], and filters [*kernel, channels / groups, outputs].
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

Extents = tuple[int, ...]

NUMPY_MODES: dict[str, Any] = {
    "circular": "wrap",
    "reflect": "reflect",
    "replicate": "edge",
    "symmetric": "symmetric",
}


@dataclasses.dataclass(frozen=True)
class Geometry:
    stride: Extents
    dilation: Extents
    pads: tuple[tuple[int, int], ...]
    groups: int = 1
    padding_mode: str | tuple[str, ...] = "zeros"
    flip: bool = False


def named_pads(name: str, size: int, window: int, stride: int) -> tuple[int, int]:
    if name in ("VALID", "CAUSAL"):
        return (window - 1 if name == "CAUSAL" else 0), 0
    total = max((math.ceil(size / stride) - 1) * stride + window - size, 0)
    low = total // 2 if name == "SAME" else total - total // 2
    return low, total - low


def output_sizes(sizes: Extents, kernel: Extents, geometry: Geometry) -> Extents:
    return tuple(
        len(range(0, size + low + high - (k - 1) * d, s))
        for size, k, s, d, (low, high) in zip(
            sizes, kernel, geometry.stride, geometry.dilation, geometry.pads, strict=True
        )
    )


def _sources(size: int, low: int, high: int, mode: str) -> np.ndarray:
    """For each place along the padded axis, the pixel that it shows, or -1 for a zero."""
    widths = max(low, 0), max(high, 0)
    if mode == "zeros":
        padded = np.pad(np.arange(size), widths, constant_values=-1)
    else:
        padded = np.pad(np.arange(size), widths, NUMPY_MODES[mode])
    return padded[max(-low, 0) : len(padded) - max(-high, 0)]


def _pairs(
    sizes: Extents, outputs: Extents, kernel: Extents, geometry: Geometry
) -> Iterator[tuple[Any, Any, Any]]:
    """Yields each tap of w, with the indices of the pixels of x and of y that it connects."""
    modes = np.broadcast_to(geometry.padding_mode, len(sizes))
    axes = zip(sizes, geometry.pads, modes, strict=True)
    sources = [_sources(size, *pair, mode) for size, pair, mode in axes]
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


def _grouped(array: Any, groups: int) -> np.ndarray:
    array = np.asarray(array).astype(np.float64)
    return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)


def _merged(array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])


def _rows(pixels: np.ndarray) -> np.ndarray:
    """From [..., group, channel] to [group, pixel, channel]."""
    return pixels.reshape(math.prod(pixels.shape[:-2]), *pixels.shape[-2:]).swapaxes(0, 1)


def _by_group(pixels: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    products = (_rows(pixels) @ matrices).swapaxes(0, 1)
    return products.reshape(*pixels.shape[:-1], matrices.shape[-1])


def fprop(x: Any, w: Any, geometry: Geometry, outputs: Extents | None = None) -> np.ndarray:
    sizes, kernel = x.shape[1:-1], w.shape[:-2]
    outputs = outputs or output_sizes(sizes, kernel, geometry)
    x, w = _grouped(x, geometry.groups), _grouped(w, geometry.groups)
    y = np.zeros((len(x), *outputs, *w.shape[-2:]))
    for tap, in_x, in_y in _pairs(sizes, outputs, kernel, geometry):
        y[in_y] += _by_group(x[in_x], w[tap].transpose(1, 0, 2))
    return _merged(y)


def dgrad(dy: Any, w: Any, x_shape: Extents, geometry: Geometry) -> np.ndarray:
    outputs, kernel = dy.shape[1:-1], w.shape[:-2]
    dy, w = _grouped(dy, geometry.groups), _grouped(w, geometry.groups)
    dx = _grouped(np.zeros(x_shape), geometry.groups)
    for tap, in_x, in_y in _pairs(x_shape[1:-1], outputs, kernel, geometry):
        terms = _by_group(dy[in_y], w[tap].transpose(1, 2, 0))
        if geometry.padding_mode == "zeros":  # no pixel repeats, and this is far quicker
            dx[in_x] += terms
        else:
            np.add.at(dx, in_x, terms)
    return _merged(dx)


def wgrad(x: Any, dy: Any, w_shape: Extents, geometry: Geometry) -> np.ndarray:
    pairs = _pairs(x.shape[1:-1], dy.shape[1:-1], w_shape[:-2], geometry)
    x, dy = _grouped(x, geometry.groups), _grouped(dy, geometry.groups)
    dw = _grouped(np.zeros(w_shape), geometry.groups)
    for tap, in_x, in_y in pairs:
        dw[tap] = (_rows(x[in_x]).swapaxes(1, 2) @ _rows(dy[in_y])).swapaxes(0, 1)
    return _merged(dw)


def causal(
    x: Any, w: Any, bias: Any, state: Any, ids: Any, dy: Any, dilation: int, activation: str | None
) -> dict[str, np.ndarray]:
    """`causal_conv`'s two results, and given dy the gradients of its four arrays, by name."""
    stream = np.concatenate([state, x], 1).astype(np.float64)
    history, steps, groups = state.shape[1], x.shape[1], x.shape[-1] // w.shape[1]
    every_id = np.concatenate([ids[:, :1].repeat(history, 1), ids], 1)
    places = np.arange(steps)[:, None] + dilation * np.arange(len(w))
    counts = (every_id[:, places] == ids[..., None])[..., None]

    # Each step is an image of its own, which holds what its taps meet.
    met = np.where(counts, stream[:, places], 0).reshape(-1, len(w), x.shape[-1])
    geometry = Geometry((1,), (1,), ((0, 0),), groups)
    z = fprop(met, w, geometry).reshape(dy.shape) + np.asarray(bias, np.float64)
    dz = (np.asarray(dy, np.float64) * _slope(activation, z)).reshape(len(met), 1, -1)
    dmet = dgrad(dz, w, met.shape, geometry).reshape(*counts.shape[:-1], -1)
    dstream = np.zeros_like(stream)
    np.add.at(dstream, (np.arange(len(x))[:, None, None], places), np.where(counts, dmet, 0))
    return {
        "y": activate(activation, z),
        "state": np.where((every_id == ids[:, -1:])[..., None], stream, 0)[:, steps:],
        "dx": dstream[:, history:],
        "dw": wgrad(met, dz, w.shape, geometry),
        "dbias": dz.sum((0, 1)),
        "dstate": dstream[:, :history],
    }


def _slope(name: str | None, z: np.ndarray) -> np.ndarray:
    """By differences, so it is wrong at a kink. The step is exact, and so is a slope of 0 or 1."""
    step = 2.0**-16
    return (activate(name, z + step) - activate(name, z - step)) / (2 * step)


def activate(name: str | None, z: np.ndarray) -> np.ndarray:
    if name == "relu":
        return np.maximum(z, 0)
    if name == "relu6":
        return np.clip(z, 0, 6)
    if name == "leaky_relu":
        return np.where(z >= 0, z, z / 100)
    if name == "hard_swish":
        return z * np.clip(z + 3, 0, 6) / 6
    if name == "gelu_exact":
        return z * np.vectorize(math.erfc)(-z / np.sqrt(2)) / 2
    if name == "silu":
        return z * (1 + np.tanh(z / 2)) / 2
    if name == "gelu":
        return z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2
    return z
