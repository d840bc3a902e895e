"""Joins images along their channels."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._core.operation import Operation, Spec


@dataclasses.dataclass(frozen=True)
class Concatenation(Operation):
    parts: int

    target = "concatenate"

    @property
    def rank(self) -> int:
        return 0  # Each pixel counts as a sample.

    @property
    def labels(self) -> tuple[str, ...]:
        return ("_",) * (self.parts + 1)

    def reference(self, *operands: Array) -> list[Array]:
        return [jnp.concatenate(operands, -1)]

    def results(self, *operands: Any) -> list[Spec]:
        channels = sum(each.shape[-1] for each in operands)
        return [((*operands[0].shape[:-1], channels), operands[0].dtype)]

    def attributes(self) -> dict[str, Any]:
        return {}
