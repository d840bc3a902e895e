"""Pads a quantised image with its zero point. One in uint8 first moves down into int8."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array, lax

from jaxconv._core.operation import Operation, Spec
from jaxconv._core.problem import Pads


def as_int8(image: Array) -> Array:
    return (image ^ 128).view(np.int8) if image.dtype == np.uint8 else image


@dataclasses.dataclass(frozen=True)
class BytePadding(Operation):
    pads: Pads  # of all axes, and none is negative

    target = "pad"

    @property
    def rank(self) -> int:
        return len(self.pads) - 1  # The samples count as pixels, since the value has none.

    @property
    def labels(self) -> tuple[str, ...]:
        return "_" * len(self.pads), "", "_" * len(self.pads)

    def reference(self, *operands: Array) -> list[Array]:
        image, value = operands
        return [lax.pad(as_int8(image), value, [(*pair, 0) for pair in self.pads])]

    def results(self, *operands: Any) -> list[Spec]:
        axes = zip(operands[0].shape, self.pads, strict=True)
        return [(tuple(size + sum(pair) for size, pair in axes), np.dtype(np.int8))]

    def attributes(self) -> dict[str, Any]:
        return {"low": tuple(low for low, _ in self.pads)}
