"""The primitives fprop, dgrad and wgrad, with their rules for every transformation.

Each is bilinear before its epilogue, and is transposed by the other two. So a derivative of any
order stays in our kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv._compat import Primitive, ad, batching
from jaxconv._core import activation, derived_rules, sharding
from jaxconv._core.epilogue import Epilogue, scaled
from jaxconv._core.problem import Pass, accumulator
from jaxconv._core.task import Task

PRIMITIVES = {pass_: Primitive(f"jaxconv_{pass_.name}") for pass_ in Pass}


def bind(task: Task, *operands: Array) -> Array:
    return PRIMITIVES[task.pass_].bind(*operands, task=task)


def run_then_activate(
    run: Callable[..., Array], task: Task, *operands: Array
) -> tuple[Array, Array]:
    """The result, and what it was before the activation."""
    linear = task.before_activation()
    z = run(
        linear, *(a.astype(each.dtype) for a, each in zip(operands, linear.operands, strict=True))
    )
    return activation.apply(task, z), z


def bind_and_save(task: Task, *operands: Array) -> tuple[Array, Array]:
    """The result, and what the activation's derivative needs. For ReLU the result is enough."""
    if task.epilogue.activation in (None, "relu"):
        result = bind(task, *operands)
        return result, result
    return run_then_activate(bind, task, *operands)


def operand_cotangent(task: Task, index: int, cotangent: Array, other: Any) -> Array:
    """From the cotangent before the activation. The first two operands each need the `other`."""
    pass_, epilogue = task.pass_, task.epilogue
    if index < 2:
        known = {pass_.result: cotangent.astype(task.dtype), pass_.operands[1 - index]: other}
        transposed = task.plain(Pass.giving(pass_.operands[index]))
        transposed = transposed.with_epilogue(Epilogue(task.dtype, epilogue.alpha))
        return bind(transposed, *(known[name] for name in transposed.pass_.operands))
    addend = epilogue.addends[index - 2]
    if addend.per_channel:
        return activation.cotangents(task, None, cotangent)[1]
    wide = cotangent.astype(accumulator(cotangent.dtype))
    return scaled(wide, epilogue.factor(addend)).astype(task.operands[index].dtype)


def _abstract_eval(*avals: Any, task: Task) -> Any:
    return sharding.result(avals, task.layouts, task.result.shape, task.result.dtype)


_compiled = jax.jit(bind, static_argnums=0)


def _impl(*operands: Array, task: Task) -> Array:
    task = task.with_plain_filter()  # no transpose is left to cancel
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
    found = tangent(task, primals, saved, tangents)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval()) if found is None else found


def tangent(
    task: Task, primals: Sequence[Array], saved: Array, tangents: Sequence[Any]
) -> Array | None:
    """Of the result, from what `bind_and_save` saved. None stands for zero."""
    result = task.result
    (a, b, *_), epilogue = primals, task.epilogue
    product = task.unrounded(epilogue.alpha)

    da, db, *rest = derived_rules.without_zeros(tangents)
    terms = [bind(product, x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    bias = None
    for addend, each in zip(epilogue.addends, rest, strict=True):
        if addend.per_channel:
            bias = each
        elif each is not None:
            terms.append(epilogue.term(addend, each, len(result.shape)))
    if (not terms and bias is None) or not jnp.issubdtype(result.dtype, jnp.inexact):
        return None
    total = functools.reduce(jnp.add, terms) if terms else None
    return activation.tangent(task, saved, total, bias).astype(result.dtype)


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
    task, moved, position = mapped(axis, operands, dims, task)
    return bind(task, *moved), position


def mapped(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], task: Task
) -> tuple[Task, Sequence[Array], int | None]:
    """The task and the operands under vmap, and where its result has the mapped axis."""
    if all(dim is None for dim in dims):
        return task, operands, None

    def placed(index: int, position: int) -> Array:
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
    moved = [each if i in shared else placed(i, position) for i, each in enumerate(operands)]
    return task, moved, position


for _primitive in PRIMITIVES.values():
    _primitive.def_abstract_eval(_abstract_eval)
    _primitive.def_impl(_impl)
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    batching.fancy_primitive_batchers[_primitive] = _batch
