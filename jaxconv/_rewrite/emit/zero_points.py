"""Has a pass read an image that is quantised with a zero point where it lies.

Its padding must hold that zero point, uint8 must move down into int8, and the bias must lose what
the zero point adds to the sums. In XLA, each of those takes as long as a narrow layer does.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np
from jax import lax

from jaxconv._compat import Literal, ShapedArray, Var
from jaxconv._core.problem import EXACT_BYTE_TERMS, Pads, Pass
from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._lowering.kernel import Extra, kernel_of
from jaxconv._rewrite import equations, known, log, steady
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.heads.folding import Neighbours

_ZERO = Literal(np.int8(0), ShapedArray((), np.dtype(np.int8)))


def taken(body: Body, lasting: Collection[Var]) -> Body:
    if not any(map(_is_fprop_of_bytes, body.eqns)):
        return body
    near, same = Neighbours(body), steady.values(body.eqns, lasting)
    eqns = [(_is_fprop_of_bytes(e) and _with_fill(e, near, same)) or e for e in body.eqns]
    return body.with_equations(equations.live(eqns, body.outputs))


def _is_fprop_of_bytes(eqn: Any) -> bool:
    if not (kernel := kernel_of(eqn)) or not isinstance(task := kernel.head, Task):
        return False
    return task.pass_ is Pass.fprop and task.dtype == np.int8 and not kernel.extra


def _with_fill(eqn: Any, near: Neighbours, same: Collection[Var]) -> Any:
    kernel = eqn.params["kernel"]
    task = kernel.head
    padded, w, *rest = eqn.invars
    image, fill, pads = _unpadded(padded, task, near)
    image, extra = _unsigned(image, near) or image, Extra.fill
    if image.aval != padded.aval or any(map(any, pads)):
        task = _with_borders(task, image.aval.shape, pads)
    # XLA computes a steady bias only once.
    varies = _has_a_plain_bias(task) and any(v not in same for v in equations.variables(rest[:1]))
    if varies and fill is not _ZERO and (bias := _before_centring(rest[0], w, fill, near)):
        task, rest[0], extra = task.with_plain_filter(), bias, Extra.zero_point
    if task is kernel.head or not coverage.is_one_call(task, kernel.route):
        return None
    log.note(log.Rule.zero_point if extra is Extra.zero_point else log.Rule.fill)
    kernel = dataclasses.replace(kernel, head=task, extra=extra)
    return kernel.in_place_of(eqn.replace(invars=[image, w, *rest, fill]))


def _unpadded(image: Atom, task: Task, near: Neighbours) -> tuple[Atom, Atom, Pads]:
    """With the value and the widths of its padding, if the pass's borders can stand for that."""
    problem, pad = task.problem, near.producer(image)
    as_it_is = image, _ZERO, ((0, 0),) * problem.rank
    if not known.is_a(pad, lax.pad_p):
        return as_it_is
    config = list(pad.params["padding_config"])
    pixels = slice(-problem.rank - 1, -1)
    pads = tuple((low, high) for low, high, _ in config[pixels])
    config[pixels] = [(gap,) for _, _, gap in config[pixels]]
    # A border cannot hold both a constant and something else.
    is_mixed = any(
        max(own) > 0 if mode == "zeros" else any(pair)
        for mode, own, pair in zip(problem.modes, problem.pads, pads, strict=True)
    )
    return as_it_is if is_mixed or any(map(any, config)) else (pad.invars[0], pad.invars[1], pads)


def _with_borders(task: Task, shape: tuple[int, ...], pads: Pads) -> Task:
    problem = task.problem
    problem = dataclasses.replace(
        problem,
        input=shape[-problem.rank - 1 : -1],
        pads=tuple((a + c, b + d) for (a, b), (c, d) in zip(problem.pads, pads, strict=True)),
        padding_mode=problem.padding_mode.replace("zeros", "constant"),
    )
    return dataclasses.replace(task, problem=problem, x=shape)


def _unsigned(image: Atom, near: Neighbours) -> Atom | None:
    """The uint8 that it is 128 less than."""
    cast = near.producer(image)
    if not cast or not known.is_a(cast, lax.bitcast_convert_type_p):
        return None
    flip = near.producer(cast.invars[0])
    if not flip or not known.is_a(flip, lax.xor_p):
        return None
    source, mask = flip.invars
    is_the_sign = isinstance(mask, Literal) and np.ndim(mask.val) == 0 and mask.val == 128
    is_whole = source.aval.dtype == np.uint8 and source.aval.shape == image.aval.shape
    return source if is_the_sign and is_whole else None


def _has_a_plain_bias(task: Task) -> bool:
    names = [each.name for each in task.epilogue.addends]
    return names[:1] == ["bias"] and task.epilogue.alpha == 1 and not task.replicas


def _before_centring(bias: Atom, w: Atom, fill: Atom, near: Neighbours) -> Atom | None:
    """The b for which `bias` is b - fill * (the sum of w for each output)."""
    difference = near.producer(bias)
    if not known.is_a(difference, lax.sub_p):
        return None
    given, excess = difference.invars
    product = near.producer(excess)
    if not known.is_a(product, lax.mul_p) or given.aval.shape != bias.aval.shape:
        return None
    zero, sums = (_unconverted(each, near) for each in product.invars)
    total = near.producer(sums)
    if not known.is_a(total, lax.reduce_sum_p) or _unconverted(total.invars[0], near) is not w:
        return None
    *terms, _ = w.aval.shape
    is_exact = sums.aval.dtype == np.int32 or (
        sums.aval.dtype == np.float32 and math.prod(terms) <= EXACT_BYTE_TERMS
    )
    is_by_output = sorted(total.params["axes"]) == list(range(len(terms)))
    are_numbers = isinstance(zero, Literal) and isinstance(fill, Literal)
    is_the_fill = np.array_equal(zero.val, fill.val) if are_numbers else zero is fill
    return given if is_exact and is_by_output and is_the_fill else None


def _unconverted(value: Atom, near: Neighbours) -> Atom:
    conversion = near.producer(value)
    return conversion.invars[0] if known.is_a(conversion, lax.convert_element_type_p) else value
