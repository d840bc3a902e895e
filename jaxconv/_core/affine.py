"""Normalisation in two operations: an array's moments, and one pass that scales and activates it.

Arrays are [*samples, pixels, channels]. cpp/core/affine.h has the formula. What turns the moments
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

PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")

_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Moments(Operation):
    """[*samples, 2, channels or pixels]: the sum, and the squared distances from the mean."""

    by_row: bool = False

    target, own_axes, keeps_results = "moments", 2, True

    @property
    def axis(self) -> int:
        return -1 if self.by_row else -2

    def reference(self, *operands: Array) -> list[Array]:
        x = operands[0].astype(np.float32)
        squares = jnp.square(x - x.mean(self.axis, keepdims=True))
        return [jnp.stack([x.sum(self.axis), squares.sum(self.axis)], -2)]

    def results(self, *operands: Any) -> list[Spec]:
        *samples, pixels, channels = operands[0].shape
        return [((*samples, 2, pixels if self.by_row else channels), _FLOAT32)]

    def attributes(self) -> dict[str, Any]:
        return {"by_row": self.by_row}

    def gradient(self, operands: Any, results: Any, cotangents: Any) -> list[Array]:
        """XLA adds this to x's other cotangent in one pass."""
        (x,) = operands
        sums, _ = _spread(results[0], self.by_row)
        of_sums, of_squares = _spread(cotangents[0], self.by_row)
        distances = x.astype(np.float32) - sums / x.shape[self.axis]
        return [(of_sums + 2 * of_squares * distances).astype(x.dtype)]


def _spread(coefficients: Array, by_row: bool) -> list[Array]:
    """Each of them, lined up with x."""
    return [jnp.expand_dims(c, -1 if by_row else -2) for c in jnp.unstack(coefficients, axis=-2)]


@dataclasses.dataclass(frozen=True)
class Affine(Operation):
    """Takes x, the coefficients, any row coefficients and any residual."""

    activation: str | None = None
    is_scaled: bool = False  # or else every scale is the constant 1
    has_rows: bool = False
    has_residual: bool = False

    target, own_axes = "affine", 2

    def preactivation(self, x: Array, coefficients: Array, *rest: Array) -> Array:
        centre, scale, shift = _spread(coefficients, False)
        row_centre, row_scale = _spread(rest[0], True) if self.has_rows else (0, 1)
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
            sums = pixel_sums(dy)
            small = [jnp.stack([-sums, jnp.zeros_like(sums), sums], -2)]
        dx = dz = small.pop() if gives_dz else self.dz(operands, dy) if masks_again else dy
        if self.is_scaled:
            scale = _spread(coefficients, False)[1]
            scale = scale * _spread(rest[0], True)[1] if self.has_rows else scale
            dx = (dz.astype(np.float32) * scale).astype(dy.dtype)
        return [dx, *small, *[dz] * self.has_residual]


@dataclasses.dataclass(frozen=True)
class AffineGradient(Operation):
    """Takes dy too. Gives the cotangents of the coefficients, and perhaps that of z."""

    of: Affine
    gives_dz: bool = True

    target, own_axes = "affine_gradient", 2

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


def pixel_sums(x: Array) -> Array:
    return Moments()(x)[0][..., 0, :]


def stacked(like: Array, by_row: bool, *coefficients: Any) -> Array:
    """For `Affine`. Each broadcasts to [*samples, channels or pixels]."""
    model = like[..., 0] if by_row else like[..., 0, :]
    zeros = jnp.zeros_like(model, np.float32)  # which has x's sharding
    return jnp.stack(
        [jax.lax.broadcast_like(_lifted(c, zeros.ndim), zeros) for c in coefficients], -2
    )


def _lifted(value: Any, ndim: int) -> Array:
    value = jnp.asarray(value, np.float32)
    return jnp.expand_dims(value, range(ndim - value.ndim))


def with_one_pixel_axis(image: Array, rank: int) -> Array:
    """From [*samples, *spatial, channels], where `rank` axes are spatial."""
    first = image.ndim - 1 - rank
    return image.reshape(*image.shape[:first], math.prod(image.shape[first:-1]), image.shape[-1])


def identity(x: Array) -> Sequence[Array]:
    """The operands with which `Affine` only activates."""
    return x, stacked(x, False, 0, 1, 0)
