"""fprop together with the moments of its result, which the CPU's kernels sum as they write it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxconv._compat import Primitive, ad, batching
from jaxconv._core import derived_rules, primitives
from jaxconv._core.affine import Moments
from jaxconv._core.operation import OPERATION
from jaxconv._core.problem import Pass
from jaxconv._core.task import Task

TALLIED = Primitive("jaxconv_tallied_fprop")


def can_tally(task: Task) -> bool:
    """Its derivative must need nothing that the kernel drops."""
    epilogue = task.epilogue
    return not epilogue.has_scale and epilogue.activation in (None, "relu")


def moments_of(task: Task) -> Moments:
    return Moments(by_row=False, rank=task.problem.rank)


def bind(task: Task, *operands: Array) -> list[Array]:
    return list(TALLIED.bind(*operands, task=task))


def in_two_steps(*operands: Array, task: Task) -> list[Array]:
    y = primitives.bind(task, *operands)
    return [y, *moments_of(task)(y)]


def _abstract_eval(*avals: Any, task: Task) -> list[Any]:
    y, _ = primitives.PRIMITIVES[Pass.fprop].abstract_eval(*avals, task=task)
    return [y, *OPERATION.abstract_eval(y, operation=moments_of(task))[0]]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, task: Task) -> Any:
    y, moments = bind(task, *primals)
    dy = primitives.tangent(task, primals, y, tangents)
    if dy is None:
        return [y, moments], [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in (y, moments)]
    return [y, moments], [dy, *moments_of(task).tangents([y], [moments], [dy])]


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, task: Task) -> Any:
    task, moved, position = primitives.mapped(axis, operands, dims, task)
    if not (task.is_symbolic or task.is_empty):
        return bind(task, *moved), [position] * 2
    y = primitives.bind(task, *moved)
    return [y, *moments_of(task).reference(y)], [position] * 2


TALLIED.multiple_results = True
TALLIED.def_abstract_eval(_abstract_eval)
derived_rules.define(TALLIED, in_two_steps)
ad.primitive_jvps[TALLIED] = _jvp
batching.fancy_primitive_batchers[TALLIED] = _batch
