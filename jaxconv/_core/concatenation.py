"""Joins images along their channels, and upsamples some of them on the way."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._core.operation import Operation, Spec


@dataclasses.dataclass(frozen=True)
class Concatenation(Operation):
    factors: tuple[tuple[int, int], ...]  # how often each part repeats its rows and its columns

    target = "concatenate"

    @property
    def rank(self) -> int:
        return 0  # Each pixel counts as a sample.

    @property
    def labels(self) -> tuple[str, ...]:
        return ("_",) * (len(self.factors) + 1)

    def reference(self, *operands: Array) -> list[Array]:
        return [jnp.concatenate(list(map(_upsampled, operands, self.factors)), -1)]

    def results(self, *operands: Any) -> list[Spec]:
        shape = list(operands[0].shape)
        for axis, factor in _repeated_axes(self.factors[0]):
            shape[axis] *= factor
        return [((*shape[:-1], sum(each.shape[-1] for each in operands)), operands[0].dtype)]

    def attributes(self) -> dict[str, Any]:
        return {}


def _repeated_axes(factors: tuple[int, int]) -> list[tuple[int, int]]:
    return [(axis, factor) for axis, factor in zip((-3, -2), factors, strict=True) if factor > 1]


def _upsampled(image: Array, factors: tuple[int, int]) -> Array:
    for axis, factor in _repeated_axes(factors):
        image = image.repeat(factor, axis)
    return image
