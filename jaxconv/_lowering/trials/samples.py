"""Random operands and the distance between results, both worked out on the device."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.problem import Shape


def random(seed: int, shape: Shape, dtype: np.dtype, device: Any) -> Array:
    """Uniform in (-0.5, 0.5), so that no sum overflows float16; for integers, in (-16, 16)."""
    return _hashed(jax.device_put(np.uint32(seed), device), shape, np.dtype(dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _hashed(seed: Array, shape: Shape, dtype: np.dtype) -> Array:
    """`jax.random` would take several times as long to compile."""
    bits = seed * np.uint32(0x632BE5AB)
    for axis in range(len(shape)):
        pitch = math.prod(shape[axis + 1 :]) % 2**32
        bits = bits + lax.broadcasted_iota(np.uint32, shape, axis) * np.uint32(pitch)
    for factor in (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D):
        bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(factor)
    scale = 2.0**-32 if jnp.issubdtype(dtype, jnp.floating) else 2.0**-27
    return (lax.bitcast_convert_type(bits, np.int32).astype(np.float32) * scale).astype(dtype)


@jax.jit
def coarse(values: Array) -> Array:
    """Odd multiples of 1/32. None is zero, since a program may divide by them."""
    return (jnp.floor(16 * values) + 0.5) / 16


@jax.jit
def runs(integers: Array) -> Array:
    """Ids that change at about every eighth step."""
    return jnp.cumsum(integers > 11, -1, integers.dtype)


@jax.jit
def rectified(values: Array) -> Array:
    return jnp.maximum(values, 0)


@jax.jit
def compare(result: Array, again: Array, reference: Array) -> tuple[Array, Array]:
    """How far a result is from the reference, and whether a second one has the same values.

    The distance leaves aside one rounding of each to a 16-bit type. It is the larger of the
    relative L2 error and the worst element's: the first alone would miss a wrong border.
    """
    wide = np.float64 if reference.dtype == np.float64 else np.float32
    repeats = ((result == again) | ((result != result) & (again != again))).all()
    # A program may take the logarithm of a random number, so it is no fault to be as infinite.
    is_moot = ~jnp.isfinite(result) & ~jnp.isfinite(reference)
    result, reference = (jnp.where(is_moot, jnp.zeros_like(a), a) for a in (result, reference))
    exact = reference.astype(wide)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        excess = (result != reference).astype(wide)
    else:
        excess = jnp.abs(result.astype(wide) - exact)
    for rounded in (result, reference):
        if jnp.issubdtype(rounded.dtype, jnp.floating) and rounded.dtype.itemsize == 2:
            limits = jnp.finfo(rounded.dtype)
            spacing = float(limits.eps) * jnp.maximum(jnp.abs(exact), float(limits.tiny))
            excess = jnp.maximum(excess - spacing / 2, 0)
    overall = jnp.sqrt(jnp.square(excess).sum() / jnp.square(exact).sum())
    # A sum keeps a NaN on every back end, and a maximum may not.
    distance = jnp.maximum(overall, excess.max() / jnp.abs(exact).max())
    return jnp.where(excess.sum() == 0, 0, distance), repeats
