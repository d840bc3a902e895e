"""Computes only once what our passes need and what does not change: before a loop, or now."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxconv import _compat
from jaxconv._compat import Primitive, ShapedArray, Var, mlir
from jaxconv._lowering.decision import Purpose
from jaxconv._lowering.kernel import KERNEL, PREPARE, kernel_of
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.emit import filters
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import backends
from jaxconv._runtime.forms import Form


@dataclasses.dataclass(frozen=True, eq=False)
class _Held:
    array: np.ndarray
    form: Form | None = None  # whose digest it is


def _lower_constant(ctx: Any, *, held: _Held) -> list[Any]:
    if held.form:
        ctx.module_context.add_keepalive(held.form)
    return [mlir.ir_constant(held.array)]


_CONSTANT = Primitive("jaxconv_constant")
_CONSTANT.def_abstract_eval(lambda *, held: ShapedArray(held.array.shape, held.array.dtype))
mlir.register_lowering(_CONSTANT, _lower_constant, cacheable=False)


def before_loop(loop: Any, setting: Setting) -> list[Any]:
    """The equations that leave its body, and then the loop. Any other equation comes back alone."""
    # JAX names an effect on an input by that input's place.
    if loop.effects or not (found := _compat.loop_body(loop)):
        return [loop]
    closed, operands = found
    body = Body.of(closed)
    constants = _compat.open_form(closed).invars[: len(operands)]
    steady, needed, eqns = _split(body.eqns, constants)
    if not needed:
        return [loop]
    log.note(log.Rule.hoisted)
    outside, results = equations.inlined(Body(constants, steady, needed), operands, loop)
    names = {each: Var(each.aval) for each in needed}
    inside = equations.live([equations.with_inputs(each, names) for each in eqns], body.outputs)
    return [*outside, _compat.with_loop_constants(loop, results, list(names.values()), inside)]


def with_constants(jaxpr: Any, body: Body, setting: Setting) -> Body:
    """`body` is to be the jaxpr's. What follows from its constants becomes more of them."""
    variables = _compat.open_form(jaxpr).constvars
    given = zip(variables, getattr(jaxpr, "consts", ()), strict=False)
    values = {v: each for v, each in given if _compat.is_readable(each)}
    steady, needed, changed = _split(body.eqns, values)
    if any(not each.aval.sharding.mesh.empty for eqn in steady for each in eqn.outvars):
        return body
    if not needed or setting.purpose is not Purpose.compile:
        return body.with_equations(changed)

    log.note(log.Rule.constant)
    sources = list(
        dict.fromkeys(v for e in steady for v in equations.variables(e.invars) if v in values)
    )
    part = _compat.jaxpr_of(sources, steady, needed)
    results = _compat.evaluate_now(
        part, [values[each] for each in sources], backends.CPU.first_device()
    )
    producers, names, constants = equations.producers_in(steady), {}, []
    in_loops = {
        v for e in changed if e.primitive is not KERNEL for v in equations.variables(e.invars)
    }
    for old in needed:
        held = _Held(results.pop(0))
        # The body of a loop knows the size of its operand, so it cannot take a digest.
        if producers[old].primitive is PREPARE and old not in in_loops:
            form = Form(held.array)
            held = _Held(np.frombuffer(form.digest, np.uint8), form)
        names[old] = Var(old.aval.update(shape=held.array.shape))
        fields = {"invars": [], "outvars": [names[old]], "params": {"held": held}}
        constants.append(producers[old].replace(primitive=_CONSTANT, **fields))
    eqns = [*constants, *(equations.with_inputs(each, names) for each in changed)]
    return body.with_equations(equations.live(eqns, body.outputs))


def _split(eqns: Sequence[Any], given: Iterable[Var]) -> tuple[list[Any], list[Var], list[Any]]:
    """The equations that give our passes steady operands, those operands, and all equations.

    The first two are empty unless a filter is prepared, since XLA does the rest well enough.
    """
    given = list(given)
    sizes = _steady_sizes(eqns, given)
    eqns = filters.prepared(eqns, sizes)
    sizes, producers = _steady_sizes(eqns, given), equations.producers_in(eqns)
    operands = (
        v
        for e in eqns
        if (kernel := kernel_of(e)) and not kernel.is_plain
        for v in equations.variables(e.invars)
    )
    forms = [
        each.outvars[0] for each in eqns if each.primitive is PREPARE and each.outvars[0] in sizes
    ]
    if not forms:
        return [], [], eqns
    # A broadcast is cheaper to make than to read.
    others = (v for v in operands if v in producers and v.aval.size <= sizes.get(v, 0))
    needed = list(dict.fromkeys([*forms, *others]))
    steady = [each for each in eqns if each.outvars and each.outvars[0] in sizes]
    return equations.live(steady, needed), needed, eqns


def _steady_sizes(eqns: Sequence[Any], given: Iterable[Var]) -> dict[Var, int]:
    """For each value that follows from the given ones alone, the size of the largest of those."""
    sizes = {
        v: v.aval.size
        for v in given
        if _compat.is_in_device_memory(v.aval) and isinstance(v.aval.size, int)
    }
    for eqn in eqns:
        inputs = equations.variables(eqn.invars)
        if all(each in sizes for each in inputs) and _is_steady(eqn):
            sizes |= dict.fromkeys(eqn.outvars, max(map(sizes.__getitem__, inputs), default=0))
    return sizes


def _is_steady(eqn: Any) -> bool:
    return (
        eqn.primitive is PREPARE
        or equations.is_pure(eqn)
        or ((body := _compat.plain_body(eqn)) is not None and all(map(_is_steady, body.eqns)))
    )
