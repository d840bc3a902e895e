"""The primitives fprop, dgrad and wgrad, with their rules for every transformation.

Each is bilinear before its epilogue, and is transposed by the other two. So a derivative of any
order stays in our kernels.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv._compat import Primitive, ad, batching
from jaxconv._core import sharding
from jaxconv._core.epilogue import ACTIVATIONS, Epilogue, scaled
from jaxconv._core.problem import Pass, accumulator
from jaxconv._core.task import Task

PRIMITIVES = {pass_: Primitive(f"jaxconv_{pass_.name}") for pass_ in Pass}


def bind(task: Task, *operands: Array) -> Array:
    return PRIMITIVES[task.pass_].bind(*operands, task=task)


def bind_and_save(task: Task, *operands: Array) -> tuple[Array, Array | None]:
    """The result, and what `through_activation` needs. ReLU stays fused: its result is enough."""
    epilogue = task.epilogue
    if epilogue.activation in (None, "relu"):
        result = bind(task, *operands)
        return result, result if epilogue.activation else None
    wide = accumulator(epilogue.dtype)
    linear = task.with_epilogue(dataclasses.replace(epilogue, activation=None, dtype=wide))
    z = bind(linear, *operands[:2], *(each.astype(wide) for each in operands[2:]))
    return ACTIVATIONS[epilogue.activation](z).astype(epilogue.dtype), z


def through_activation(activation: str | None, saved: Array | None, tangent: Array) -> Array:
    """Multiplies a tangent or a cotangent by the activation's derivative."""
    if activation is None or saved is None:
        return tangent
    if activation == "relu":
        return jnp.where(saved > 0, tangent, 0)
    return jax.jvp(ACTIVATIONS[activation], (saved,), (tangent.astype(saved.dtype),))[1]


def operand_cotangent(task: Task, index: int, cotangent: Array, other: Any) -> Array:
    """From the cotangent before the activation. The first two operands each need the `other`."""
    pass_, epilogue = task.pass_, task.epilogue
    if index < 2:
        known = {pass_.result: cotangent.astype(task.dtype), pass_.operands[1 - index]: other}
        transposed = task.plain(Pass.giving(pass_.operands[index]))
        transposed = transposed.with_epilogue(Epilogue(task.dtype, epilogue.alpha))
        return bind(transposed, *(known[name] for name in transposed.pass_.operands))

    addend, wide = epilogue.addends[index - 2], accumulator(cotangent.dtype)
    if addend.per_channel:
        axes = tuple(range(task.problem.replica_axes, cotangent.ndim - 1))
        cotangent = cotangent.sum(axes, dtype=wide)
    return scaled(cotangent.astype(wide), epilogue.factor(addend)).astype(
        task.operands[index].dtype
    )


_compiled = jax.jit(bind, static_argnums=0)


def _impl(*operands: Array, task: Task) -> Array:
    # Under any of these, jit would evaluate the primitive eagerly, and so call this again.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        result = _compiled(task, *operands)
    for kind, wanted, test in (
        ("nan", jax.debug_nans, jnp.isnan),
        ("inf", jax.debug_infs, jnp.isinf),
    ):
        if wanted.value and test(result).any():
            raise FloatingPointError(
                f"invalid value ({kind}) encountered in jaxconv's {task.pass_.name}"
            )
    return result


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, task: Task) -> tuple[Array, Any]:
    result, saved = bind_and_save(task, *primals)
    (a, b, *_), epilogue = primals, task.epilogue
    product = task.unrounded(epilogue.alpha)

    def term(index: int, tangent: Array) -> Array:
        if index < 2:
            return bind(product, *((a, tangent) if index else (tangent, b)))
        added = epilogue.term(epilogue.addends[index - 2], tangent, result.ndim)
        return jax.lax.broadcast_like(added, result)

    terms = [term(i, each) for i, each in enumerate(tangents) if type(each) is not ad.Zero]
    if not terms or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    tangent = through_activation(epilogue.activation, saved, functools.reduce(jnp.add, terms))
    return result, tangent.astype(result.dtype)


def _transpose(cotangent: Any, *operands: Any, task: Task) -> list[Array | None]:
    wanted = [ad.is_undefined_primal(operand) for operand in operands]
    if task.epilogue.activation or all(wanted[:2]):
        raise ValueError(
            "a convolution can be transposed in one of its two operands, and without an activation"
        )
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    other = operands[1] if wanted[0] else operands[0]
    return [
        operand_cotangent(task, index, cotangent, other) if want else None
        for index, want in enumerate(wanted)
    ]


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, task: Task
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return bind(task, *operands), None

    def mapped(index: int, position: int) -> Array:
        front = batching.bdim_at_front(
            operands[index], dims[index], axis.size, axis.explicit_mesh_axis
        )
        return jnp.moveaxis(front, 0, position)

    # With one filter for all, the mapped axis is one more batch axis. Otherwise it holds replicas.
    shared = [index for index, each in enumerate(task.operands) if not each.has_batch]
    if task.result.has_batch and all(dims[index] is None for index in shared):
        position = task.problem.replica_axes
        task = task.with_leading_axes(task.replicas, (axis.size, *task.batch_axes))
    else:
        shared, position = [], 0
        task = task.with_leading_axes((axis.size, *task.replicas), task.batch_axes)
    moved = [each if i in shared else mapped(i, position) for i, each in enumerate(operands)]
    return bind(task, *moved), position


for _primitive in PRIMITIVES.values():
    _primitive.def_abstract_eval(sharding.result_aval)
    _primitive.def_impl(_impl)
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    batching.fancy_primitive_batchers[_primitive] = _batch
