"""A convolution's bias and activation under differentiation, and where its kernel cannot activate.

On the CPU each direction is one pass over memory. Elsewhere XLA fuses the same in `jax.numpy`.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv._core import affine, operation
from jaxconv._core.affine import Affine
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.problem import accumulator
from jaxconv._core.task import Task


def _has_kernel(task: Task, array: Array) -> bool:
    """The kernels have the channels last, so they would bring back a planar pass's transposes."""
    return not task.may_be_planar and not operation.refusal(jax.typeof(array))


def _elementwise(task: Task, function: Callable[..., Array], *arrays: Array) -> Array:
    """In the layout that the pass may run in. XLA moves no transpose past a value of two uses."""
    if not task.may_be_planar:
        return function(*arrays)
    result = function(*(task.to_planar(task.result, each) for each in arrays))
    return task.from_planar(task.result, result)


def _activating(task: Task, z: Array) -> tuple[Affine, Sequence[Array]]:
    """The operation that only activates z, and its operands."""
    rank = task.problem.rank
    return Affine(task.epilogue.activation, rank=rank), affine.identity(z, rank)


def _over_the_batch(task: Task, sums: Array) -> Array:
    return sums.sum(tuple(range(len(task.replicas), sums.ndim - 1)), dtype=accumulator(sums.dtype))


def apply(task: Task, z: Array) -> Array:
    name = task.epilogue.activation
    assert name
    if _has_kernel(task, z):
        activate, operands = _activating(task, z)
        (y,) = activate(*operands)
    else:
        y = _elementwise(task, ACTIVATIONS[name], z)
    return y.astype(task.epilogue.dtype)


def _times_derivative(task: Task, saved: Array, tangent: Array) -> Array:
    if (name := task.epilogue.activation) is None:
        return tangent
    if name == "relu":
        return jnp.where(saved > 0, tangent, 0)

    def product(saved: Array, tangent: Array) -> Array:
        return jax.jvp(ACTIVATIONS[name], (saved,), (tangent.astype(saved.dtype),))[1]

    return _elementwise(task, product, saved, tangent)


def tangent(task: Task, saved: Array, terms: Array | None, bias: Array | None) -> Array:
    """The result's, from that of the bias and that of all else. `saved` is z, or for ReLU y."""
    name = task.epilogue.activation
    if bias is not None:
        bias = jnp.expand_dims(bias, range(bias.ndim - 1, bias.ndim - 1 + len(task.batch_axes)))
    if _has_kernel(task, saved) and (bias is not None or name not in (None, "relu")):
        activate, operands = _activating(task, saved)
        tangents = (
            None if terms is None else terms.astype(saved.dtype),
            None if bias is None else affine.stacked(saved, False, activate.rank, 0, 0, bias),
        )
        return activate.tangents(operands, [], tangents)[0]
    if bias is not None:
        spatial = range(bias.ndim - 1, saved.ndim - 1)
        spread = jax.lax.broadcast_like(jnp.expand_dims(bias, spatial), saved)
        terms = spread if terms is None else terms + spread
    assert terms is not None
    return _times_derivative(task, saved, terms)


def cotangents(
    task: Task, saved: Array | None, dy: Array, of_bias: bool
) -> tuple[Array, Array | None]:
    """Those of z and, if it is wanted, of the bias. Without an activation nothing is saved."""
    name = task.epilogue.activation
    if saved is not None and _has_kernel(task, saved) and (of_bias or name != "relu"):
        activate, operands = _activating(task, saved)
        dz, small = activate.gradient(operands, [], [dy.astype(saved.dtype)])
        return dz, _over_the_batch(task, small[..., 2, :])
    dz = dy if saved is None else _times_derivative(task, saved, dy)
    return dz, bias_cotangent(task, dz) if of_bias else None


def bias_cotangent(task: Task, dz: Array) -> Array:
    return _over_the_batch(
        task, affine.pixel_sums(dz, task.problem.rank) if _has_kernel(task, dz) else dz
    )
