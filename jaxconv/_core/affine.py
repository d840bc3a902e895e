"""Normalisation in two operations: an array's moments, and one pass that scales and activates it.

Arrays are [*samples, *pixels, channels]. cpp/core/affine.h has the formula. What turns the moments
into coefficients is small, and stays in `jax.numpy`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.operation import Operation, Spec
from jaxconv._core.problem import Shape

PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")

_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Moments(Operation):
    """[*samples, 2, channels or *pixels]: the sum, and the squared distances from the mean."""

    by_row: bool = False
    rank: int = 1

    target, keeps_results = "moments", True

    @property
    def labels(self) -> tuple[str, ...]:
        return "pc", "_p" if self.by_row else "_c"

    @property
    def axes(self) -> tuple[int, ...]:
        return summed_axes(self.by_row, self.rank)

    def count(self, shape: Shape) -> int:
        return int(math.prod(shape[axis] for axis in self.axes))

    def stack(self, sums: Array, squares: Array) -> Array:
        return jnp.stack([sums, squares], _stack_axis(self.by_row, self.rank))

    def spread(self, moments: Array) -> list[Array]:
        return _spread(moments, self.by_row, self.rank)

    def reference(self, *operands: Array) -> list[Array]:
        x = operands[0].astype(np.float32)
        squares = jnp.square(x - x.mean(self.axes, keepdims=True))
        return [self.stack(x.sum(self.axes), squares.sum(self.axes))]

    def results(self, *operands: Any) -> list[Spec]:
        shape, first = operands[0].shape, -self.rank - 1
        kept = shape[first:-1] if self.by_row else shape[-1:]
        return [((*shape[:first], 2, *kept), _FLOAT32)]

    def attributes(self) -> dict[str, Any]:
        return {"by_row": self.by_row}

    def gradient(self, operands: Any, results: Any, cotangents: Any) -> list[Array]:
        """XLA adds this to x's other cotangent in one pass."""
        (x,) = operands
        sums, _ = self.spread(results[0])
        of_sums, of_squares = self.spread(cotangents[0])
        distances = x.astype(np.float32) - sums / self.count(x.shape)
        return [(of_sums + 2 * of_squares * distances).astype(x.dtype)]


def summed_axes(by_row: bool, rank: int) -> tuple[int, ...]:
    """Those of x along which moments and coefficients are constant."""
    return (-1,) if by_row else tuple(range(-rank - 1, -1))


def _stack_axis(by_row: bool, rank: int) -> int:
    return -rank - 1 if by_row else -2


def _spread(coefficients: Array, by_row: bool, rank: int) -> list[Array]:
    """Each of them, lined up with x."""
    apart = jnp.unstack(coefficients, axis=_stack_axis(by_row, rank))
    return [jnp.expand_dims(each, summed_axes(by_row, rank)) for each in apart]


@dataclasses.dataclass(frozen=True)
class Affine(Operation):
    """Takes x, the coefficients, any row coefficients and any residual."""

    activation: str | None = None
    is_scaled: bool = False  # or else every scale is the constant 1
    has_rows: bool = False
    has_residual: bool = False
    rank: int = 1

    target = "affine"

    @property
    def labels(self) -> tuple[str, ...]:
        return "pc", "_c", *["_p"] * self.has_rows, *["pc"] * self.has_residual, "pc"

    def preactivation(self, x: Array, coefficients: Array, *rest: Array) -> Array:
        centre, scale, shift = _spread(coefficients, False, self.rank)
        row_centre, row_scale = _spread(rest[0], True, self.rank) if self.has_rows else (0, 1)
        z = (x.astype(np.float32) - centre - row_centre) * (scale * row_scale) + shift
        return z + rest[-1].astype(np.float32) if self.has_residual else z

    def reference(self, *operands: Array) -> list[Array]:
        z = self.preactivation(*operands)
        y = ACTIVATIONS[self.activation](z) if self.activation else z
        return [y.astype(operands[0].dtype)]

    def results(self, *operands: Any) -> list[Spec]:
        return [(operands[0].shape, operands[0].dtype)]

    def attributes(self) -> dict[str, Any]:
        flags = {"has_rows": self.has_rows, "has_residual": self.has_residual}
        return flags | {"activation": self.activation or "none"}

    def dz(self, operands: Sequence[Array], dy: Array) -> Array:
        dy = dy.astype(np.float32)
        if self.activation is None:
            return dy
        return jax.vjp(ACTIVATIONS[self.activation], self.preactivation(*operands))[1](dy)[0]

    def gradient(self, operands: Any, _results: Any, cotangents: Any) -> list[Array]:
        (dy,), (_, coefficients, *rest) = cotangents, operands
        # XLA scales dz in a pass of its own, where it costs less to mask dy again than to read dz.
        masks_again = (
            self.is_scaled and not self.has_residual and self.activation in PIECEWISE_LINEAR
        )
        gives_dz = bool(self.activation) and not masks_again
        if self.activation or self.is_scaled or self.has_rows:
            small = AffineGradient(self, gives_dz)(*operands, dy)
        else:  # which needs no x
            sums = pixel_sums(dy, self.rank)
            small = [jnp.stack([-sums, jnp.zeros_like(sums), sums], -2)]
        dx = dz = small.pop() if gives_dz else self.dz(operands, dy) if masks_again else dy
        if self.is_scaled:
            scale = _spread(coefficients, False, self.rank)[1]
            scale = scale * _spread(rest[0], True, self.rank)[1] if self.has_rows else scale
            dx = (dz.astype(np.float32) * scale).astype(dy.dtype)
        return [dx, *small, *[dz] * self.has_residual]


@dataclasses.dataclass(frozen=True)
class AffineGradient(Operation):
    """Takes dy too. Gives the cotangents of the coefficients, and perhaps that of z."""

    of: Affine
    gives_dz: bool = True

    target = "affine_gradient"

    @property
    def rank(self) -> int:
        return self.of.rank

    @property
    def labels(self) -> tuple[str, ...]:
        return *self.of.labels, "_c", *["_p"] * self.of.has_rows, *["pc"] * self.gives_dz

    def reference(self, *operands: Array) -> list[Array]:
        *primals, dy = operands
        dz = self.of.dz(primals, dy)
        small = jax.vjp(self.of.preactivation, *primals)[1](dz)[1 : 2 + self.of.has_rows]
        return [*small, *[dz.astype(dy.dtype)] * self.gives_dz]

    def results(self, *operands: Any) -> list[Spec]:
        like = [*operands[1 : 2 + self.of.has_rows], *operands[:1] * self.gives_dz]
        return [(each.shape, each.dtype) for each in like]

    def attributes(self) -> dict[str, Any]:
        return self.of.attributes() | {"gives_dz": self.gives_dz}


def pixel_sums(x: Array, rank: int) -> Array:
    return Moments(False, rank)(x)[0][..., 0, :]


def stacked(like: Array, by_row: bool, rank: int, *coefficients: Any) -> Array:
    """For `Affine`. Each broadcasts to [*samples, channels or *pixels]."""
    model = like[..., 0] if by_row else like[..., *[0] * rank, :]
    zeros = jnp.zeros_like(model, np.float32)  # which has x's sharding
    spread = [jax.lax.broadcast_like(_lifted(each, zeros.ndim), zeros) for each in coefficients]
    return jnp.stack(spread, _stack_axis(by_row, rank))


def _lifted(value: Any, ndim: int) -> Array:
    value = jnp.asarray(value, np.float32)
    return jnp.expand_dims(value, range(ndim - value.ndim))


def identity(x: Array, rank: int) -> Sequence[Array]:
    """The operands with which `Affine` only activates."""
    return x, stacked(x, False, rank, 0, 1, 0)
