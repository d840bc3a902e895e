"""lax's pooling primitives, as our operations. A sum over windows is a depthwise convolution."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._api.input_dilation import dilated_conv
from jaxconv._core import operation
from jaxconv._core.pooling import MaxPool, MaxPoolGradient
from jaxconv._core.problem import inverse, permuted

_MAX_RANK = 3
_MIN_CHANNELS = 3  # with fewer, most of a vector would idle
_MIN_ROW_OUTPUTS = 4  # likewise, in the gradient of a plane


@dataclasses.dataclass(frozen=True)
class _Windows:
    order: tuple[int, ...]  # of the axes: samples, then the pooled ones, then any channels
    pooled: tuple[int, ...]
    pool: MaxPool

    @property
    def ends_with_pixels(self) -> bool:
        return len(self.order) - 1 in self.pooled

    @classmethod
    def of(cls, params: dict[str, Any]) -> "_Windows":
        window, stride = params["window_dimensions"], params["window_strides"]
        dilation, pads = params.get("window_dilation", (1,) * len(window)), params["padding"]
        axes = range(len(window))
        gaps = params.get("base_dilation", (1,) * len(window))
        pooled = tuple(i for i in axes if max(window[i], stride[i], gaps[i]) > 1 or any(pads[i]))
        # Windows of one pixel along the axes before the channels save two transposes.
        span = tuple(axes[min(pooled, default=0) : -1])
        if pooled and set(pooled) <= set(span) and len(span) <= _MAX_RANK:
            pooled = span
        others = [i for i in axes if i not in pooled]
        window, stride, dilation = (
            tuple(map(int, permuted(each, pooled))) for each in (window, stride, dilation)
        )
        pairs = tuple((int(low), int(high)) for low, high in permuted(pads, pooled))
        order = (*others[:-1], *pooled, *others[-1:])
        return cls(order, pooled, MaxPool(window, stride, dilation, pairs))

    def run(self, function: Callable[..., Array], *arrays: Array) -> Array:
        result = function(*(each.transpose(self.order) for each in arrays))
        return result.transpose(inverse(self.order))

    def run_on_planes(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Each plane is an image of one channel, so usually nothing moves."""
        order = (*(axis for axis in self.order if axis not in self.pooled), *self.pooled)
        result = function(*(each.transpose(order)[..., None] for each in arrays))
        return result[..., 0].transpose(inverse(order))


def refusal(operands: Any, result: Any, params: dict[str, Any], is_sum: bool = False) -> str | None:
    x, windows = operands[-1], _Windows.of(params)
    if reason := next(filter(None, map(operation.refusal, (*operands, result))), None):
        return reason
    if not 1 <= len(windows.pool.window) <= _MAX_RANK:
        return f"jaxconv pools over 1 to {_MAX_RANK} axes"
    if len(windows.pool.window) == x.ndim or x.shape[windows.order[-1]] < _MIN_CHANNELS:
        return f"it has fewer than {_MIN_CHANNELS} channels"
    if any(x.sharding.spec.partitions) and (
        windows.order[0] != 0 or x.ndim == windows.pool.rank + 1
    ):
        return "its channels or pixels are sharded"
    if set(params.get("base_dilation", ())) - {1} and not is_sum:
        return "its input is dilated"
    if params.get("select_prim", lax.ge_p) is not lax.ge_p:
        return "it takes minima"
    axes = zip(x.shape, params["window_dimensions"], params["padding"], strict=True)
    if any(size == extent == max(pair) + 1 > 2 for size, extent, pair in axes):
        return "it is cumulative, which XLA does in fewer steps"
    return None


def max_pool(x: Array, **params: Any) -> Array:
    windows = _Windows.of(params)
    return _runner(windows, params)(lambda x: windows.pool(x)[0], x)


def max_pool_gradient(dy: Array, x: Array, **params: Any) -> Array:
    windows = _Windows.of(params)
    run = _runner(windows, params) if dy.shape[-1] >= _MIN_ROW_OUTPUTS else windows.run
    return run(lambda *arrays: MaxPoolGradient(windows.pool)(*arrays)[0], x, dy)


def _is_planar(windows: _Windows, params: dict[str, Any]) -> bool:
    return windows.ends_with_pixels and bool(params.get("keeps_planes"))


def _runner(windows: _Windows, params: dict[str, Any]) -> Callable[..., Array]:
    return windows.run_on_planes if _is_planar(windows, params) else windows.run


def sum_pool(x: Array, *, base_dilation: tuple[int, ...], **params: Any) -> Array:
    windows = _Windows.of(params | {"base_dilation": base_dilation})
    pool, channels = windows.pool, x.shape[windows.order[-1]]
    gaps = permuted(base_dilation, windows.pooled)

    def sums(x: Array) -> Array:
        is_dense = set(pool.stride + pool.dilation) == {1}
        if is_dense and pool.window == gaps and pool.pads == tuple((n - 1, n - 1) for n in gaps):
            return _repeated(x, gaps)  # each window holds one pixel
        return dilated_conv(
            x, jnp.ones((*pool.window, 1, channels), x.dtype), None, None, input_dilation=gaps,
            stride=pool.stride, padding=pool.pads, dilation=pool.dilation, groups=channels,
            precision="highest", out_dtype=None, algorithm="auto", activation=None,
            forward_mode=True, channels_first=_is_planar(windows, params),
        )  # fmt: skip

    return windows.run(sums, x)


def _repeated(x: Array, counts: tuple[int, ...]) -> Array:
    for axis, count in enumerate(counts, x.ndim - len(counts) - 1):
        x = jnp.repeat(x, count, axis)
    return x
