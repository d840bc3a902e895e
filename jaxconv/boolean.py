"""Logical functions of masks, as jaxconv's own kernels. Broadcasting copies nothing.

`jax.numpy`'s versions fuse with the operations around them and these cannot, so inside a larger
program those are usually faster.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxconv._api.arrays import as_array, check_addressable
from jaxconv._core import sharding
from jaxconv._lowering import coverage
from jaxconv._runtime.backend import Backend

__all__ = ["logical_and", "logical_not", "logical_or", "logical_xor"]


def logical_not(x: ArrayLike, /) -> Array:
    """True where x is zero.

    Examples:
        >>> logical_not(jnp.array([True, False])).tolist()
        [False, True]
    """
    return _combine("not", as_array("x", x))


def logical_and(x: ArrayLike, y: ArrayLike, /) -> Array:
    """True where neither x nor y is zero. They broadcast as in NumPy."""
    return _combine("and", as_array("x", x), as_array("y", y))


def logical_or(x: ArrayLike, y: ArrayLike, /) -> Array:
    """True where x or y is not zero. They broadcast as in NumPy."""
    return _combine("or", as_array("x", x), as_array("y", y))


def logical_xor(x: ArrayLike, y: ArrayLike, /) -> Array:
    """True where just one of x and y is zero. They broadcast as in NumPy."""
    return _combine("xor", as_array("x", x), as_array("y", y))


@functools.partial(jax.jit, static_argnums=0)
def _combine(function: str, *arrays: Array) -> Array:
    shapes = [array.shape for array in arrays]
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        raise ValueError(f"x and y must broadcast together, got shapes {shapes}") from None
    check_addressable(shape)
    # With equal ranks, vmap can give an operand that it does not map an axis of extent 1.
    masks = [lax.expand_dims(each.astype(bool), range(len(shape) - each.ndim)) for each in arrays]

    def kernel(backend: Backend, *masks: Array) -> Array:
        result = jax.ShapeDtypeStruct(shape, bool)
        call = jax.ffi.ffi_call(backend.target("logical"), result, vmap_method="expand_dims")
        return _whole(call(*masks, function=function), *masks)[0]

    kernels = {
        platform: functools.partial(kernel, backend)
        for platform in ("cpu", "cuda")
        if (backend := coverage.serving(platform))
    }
    return lax.platform_dependent(
        *_whole(*masks), default=getattr(jnp, f"logical_{function}"), **kernels
    )


def _whole(*arrays: Array) -> list[Array]:
    """Replicated, and inside `shard_map` all varying over the same axes."""
    return sharding.conform(arrays, [((),) * array.ndim for array in arrays])
