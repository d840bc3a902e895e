"""A convolution's bias and activation under differentiation, and where its kernel cannot activate.

They are plain arithmetic with the rewrite's mark, so on the CPU each direction is one pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv._core import marks
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.problem import accumulator
from jaxconv._core.task import Task


def _fusible(function: Callable[..., Any]) -> Callable[..., Any]:
    """An eager call is one program too."""
    jitted = jax.jit(function, static_argnums=0, inline=True)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with marks.marked():
            return jitted(*arguments)

    return call


def _elementwise(task: Task, function: Callable[..., Array], *arrays: Array) -> Array:
    """In the layout that the pass may run in. XLA moves no transpose past a value of two uses."""
    if not task.may_be_planar:
        return function(*arrays)
    result = function(*(task.to_planar(task.result, each) for each in arrays))
    return task.from_planar(task.result, result)


@_fusible
def apply(task: Task, z: Array) -> Array:
    assert task.epilogue.activation
    return _elementwise(task, ACTIVATIONS[task.epilogue.activation], z).astype(task.epilogue.dtype)


def _times_derivative(task: Task, saved: Array, tangent: Array) -> Array:
    if (name := task.epilogue.activation) is None:
        return tangent

    def product(saved: Array, tangent: Array) -> Array:
        if name == "relu":
            return jnp.where(saved > 0, tangent, 0)
        return jax.jvp(ACTIVATIONS[name], (saved,), (tangent.astype(saved.dtype),))[1]

    return _elementwise(task, product, saved, tangent)


def tangent(task: Task, saved: Array, terms: Array | None, bias: Array | None) -> Array:
    """The result's, from that of the bias and that of all else. `saved` is z, or for ReLU y."""
    with marks.marked():
        if bias is not None:
            bias = jnp.expand_dims(bias, range(bias.ndim - 1, saved.ndim - 1))
            spread = jax.lax.broadcast_like(bias, saved)
            terms = spread if terms is None else terms + spread
        assert terms is not None
        return _times_derivative(task, saved, terms)


@_fusible
def cotangents(task: Task, saved: Array | None, dy: Array) -> tuple[Array, Array]:
    """Those of z and of the bias. Without an activation nothing is saved."""
    dz = dy if saved is None else _times_derivative(task, saved, dy)
    axes = tuple(range(len(task.replicas), dz.ndim - 1))
    return dz, dz.sum(axes, dtype=accumulator(dz.dtype))
