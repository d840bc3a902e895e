"""What follows a pass's sums: its description, and the same in `jax.numpy`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._core.problem import accumulator
from jaxconv._runtime import backends


class Addend(NamedTuple):
    """A row of the table in cpp/ffi/table.h, which says what the columns mean."""

    name: str
    per_channel: bool
    factor: str
    in_place: bool


ADDENDS = {row[0]: Addend(*row) for row in backends.CPU.module.addends}
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    name: getattr(jax.nn, name, functools.partial(jax.nn.gelu, approximate=False))
    for name in backends.CPU.module.activations  # jax.nn has all of them but gelu_exact
}
EPILOGUE_ACTIVATIONS = backends.CPU.module.epilogue_activations  # of every back end


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """activation(alpha * sum + the rest), in the accumulator's type, rounded to `dtype`."""

    dtype: np.dtype  # the operands' or the accumulator's
    alpha: float = 1.0
    beta: float = 0.0
    addends: tuple[Addend, ...] = ()  # they follow a pass's two operands
    activation: str | None = None
    is_widened: bool = False  # whether the user's result has 16 bits, and only this step has more

    @classmethod
    def plain(cls, operands: np.dtype) -> "Epilogue":
        return cls(accumulator(operands) if jnp.issubdtype(operands, jnp.integer) else operands)

    def factor(self, addend: Addend) -> float:
        return float(getattr(self, addend.factor)) if addend.factor else 1.0

    def term(self, addend: Addend, value: Array, ndim: int) -> Array:
        """What an addend brings to a result of that rank, to which it broadcasts."""
        if addend.per_channel:  # [*replicas, channels]
            value = jnp.expand_dims(value, range(value.ndim - 1, ndim - 1))
        return scaled(value.astype(accumulator(self.dtype)), self.factor(addend))

    def apply(self, sums: Array, addends: Sequence[Array]) -> Array:
        """In the type of the sums, where it cannot happen inside a kernel."""
        value = scaled(sums, self.alpha)
        for addend, array in zip(self.addends, addends, strict=True):
            value = value + self.term(addend, array, sums.ndim).astype(sums.dtype)
        if self.activation:
            value = ACTIVATIONS[self.activation](value)
        return value.astype(self.dtype)


def scaled(value: Array, scale: float) -> Array:
    return value if scale == 1 else value * np.float64(scale).astype(value.dtype)
