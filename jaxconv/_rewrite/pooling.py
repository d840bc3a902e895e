"""lax's pooling primitives, as our operations. A sum over windows is a depthwise convolution."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._api.arrays import inverse, permuted
from jaxconv._api.conv import conv
from jaxconv._core import operation
from jaxconv._core.pooling import MaxPool, MaxPoolGradient

_MIN_CHANNELS = 3  # with fewer, most of a vector would idle


@dataclasses.dataclass(frozen=True)
class _Windows:
    order: tuple[int, ...]  # of the axes: samples, then the pooled ones, then any channels
    pool: MaxPool

    @classmethod
    def of(cls, params: dict[str, Any]) -> "_Windows":
        window, stride = params["window_dimensions"], params["window_strides"]
        dilation, pads = params.get("window_dilation", (1,) * len(window)), params["padding"]
        axes = range(len(window))
        pooled = tuple(i for i in axes if window[i] > 1 or stride[i] > 1 or any(pads[i]))
        others = [i for i in axes if i not in pooled]
        window, stride, dilation = (
            tuple(map(int, permuted(each, pooled))) for each in (window, stride, dilation)
        )
        pairs = tuple((int(low), int(high)) for low, high in permuted(pads, pooled))
        return cls((*others[:-1], *pooled, *others[-1:]), MaxPool(window, stride, dilation, pairs))

    def run(self, function: Callable[..., Array], *arrays: Array) -> Array:
        result = function(*(each.transpose(self.order) for each in arrays))
        return result.transpose(inverse(self.order))


def refusal(operands: Any, result: Any, params: dict[str, Any]) -> str | None:
    x, windows = operands[-1], _Windows.of(params)
    if reason := next(filter(None, map(operation.refusal, (*operands, result))), None):
        return reason
    if not 1 <= len(windows.pool.window) <= 3:
        return "jaxconv pools over 1 to 3 axes"
    if len(windows.pool.window) == x.ndim or x.shape[windows.order[-1]] < _MIN_CHANNELS:
        return f"it has fewer than {_MIN_CHANNELS} channels"
    if any(x.sharding.spec.partitions) and (
        windows.order[0] != 0 or x.ndim == windows.pool.rank + 1
    ):
        return "its channels or pixels are sharded"
    if set(params.get("base_dilation", ())) - {1}:
        return "its input is dilated"
    if params.get("select_prim", lax.ge_p) is not lax.ge_p:
        return "it takes minima"
    axes = zip(x.shape, params["window_dimensions"], params["padding"], strict=True)
    if any(size == extent == max(pair) + 1 > 2 for size, extent, pair in axes):
        return "it is cumulative, which XLA does in fewer steps"
    return None


def max_pool(x: Array, **params: Any) -> Array:
    windows = _Windows.of(params)
    return windows.run(lambda x: windows.pool(x)[0], x)


def max_pool_gradient(dy: Array, x: Array, **params: Any) -> Array:
    windows = _Windows.of(params)
    return windows.run(lambda *arrays: MaxPoolGradient(windows.pool)(*arrays)[0], x, dy)


def sum_pool(x: Array, **params: Any) -> Array:
    windows = _Windows.of(params)
    pool, channels = windows.pool, x.shape[windows.order[-1]]

    def sums(x: Array) -> Array:
        return conv(
            x, jnp.ones((*pool.window, 1, channels), x.dtype), stride=pool.stride,
            padding=pool.pads, dilation=pool.dilation, groups=channels, precision="highest",
            forward_mode=True,
        )  # fmt: skip

    return windows.run(sums, x)
