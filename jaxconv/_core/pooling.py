"""Max pooling and its gradient, over [*samples, *spatial, channels]."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxconv._core.operation import Operation, Spec
from jaxconv._core.problem import Pads, window


@dataclasses.dataclass(frozen=True)
class MaxPool(Operation):
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: Pads

    target, labels = "max_pool", ("pc", "pc")

    @property
    def rank(self) -> int:
        return len(self.window)

    def reference(self, *operands: Array) -> list[Array]:
        (x,) = operands

        def every_axis(values: Any, other: Any = 1) -> tuple[Any, ...]:
            return (*[other] * (x.ndim - self.rank - 1), *values, other)

        geometry = every_axis(self.window), every_axis(self.stride), every_axis(self.pads, (0, 0))
        lowest = np.array(-np.inf, x.dtype)
        return [lax.reduce_window(x, lowest, lax.max, *geometry, None, every_axis(self.dilation))]

    def results(self, *operands: Any) -> list[Spec]:
        (x,) = operands
        extents = map(window, self.window, self.dilation)
        axes = zip(x.shape[-self.rank - 1 : -1], extents, self.stride, self.pads, strict=True)
        sizes = [(size + sum(pair) - extent) // step + 1 for size, extent, step, pair in axes]
        return [((*x.shape[: -self.rank - 1], *sizes, x.shape[-1]), x.dtype)]

    def attributes(self) -> dict[str, Any]:
        geometry = {"window": self.window, "stride": self.stride, "dilation": self.dilation}
        return geometry | {"pad": tuple(low for low, _ in self.pads)}


@dataclasses.dataclass(frozen=True)
class MaxPoolGradient(Operation):
    """Takes x and dy."""

    of: MaxPool

    target, labels = "max_pool_gradient", ("pc", "pc", "pc")

    @property
    def rank(self) -> int:
        return self.of.rank

    def reference(self, *operands: Array) -> list[Array]:
        x, dy = operands
        return list(jax.vjp(self.of.reference, x)[1]([dy]))

    def results(self, *operands: Any) -> list[Spec]:
        return [(operands[0].shape, operands[0].dtype)]

    def attributes(self) -> dict[str, Any]:
        return self.of.attributes()
