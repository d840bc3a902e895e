"""Computes only once what our passes need and what does not change: before a loop, or now."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv import _compat
from jaxconv._compat import Primitive, ShapedArray, Var, mlir
from jaxconv._core.program import FUSED, PREPARE, PROGRAM
from jaxconv._lowering.decision import Purpose
from jaxconv._rewrite import equations, filters
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import backends
from jaxconv._runtime.forms import Form

_UNSTEADY = {"rng_uniform", "optimization_barrier", "axis_index", "after_all", "create_token"}
_STEADY = {each.name for each in vars(lax).values() if isinstance(each, Primitive)} - _UNSTEADY
_STEADY |= {"add_any", PREPARE.name, *equations.IDENTITIES}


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
    body = _compat.open_form(closed)
    steady, needed, eqns = _split(body.eqns, body.invars[: len(operands)], setting.inside(loop))
    if not needed:
        return [loop]
    part = _compat.jaxpr_of(body.invars[: len(operands)], steady, needed, body)
    outside, results = equations.opened(part, operands, loop)
    names = {each: Var(each.aval) for each in needed}
    inside = equations.live([equations.with_inputs(each, names) for each in eqns], body.outvars)
    return [*outside, _compat.with_loop_constants(loop, results, list(names.values()), inside)]


def with_constants(
    jaxpr: Any, eqns: Sequence[Any], outputs: Sequence[Atom], setting: Setting
) -> list[Any]:
    """`eqns` are to be those of the jaxpr. What follows from its constants becomes more of them."""
    variables = _compat.open_form(jaxpr).constvars
    given = zip(variables, getattr(jaxpr, "consts", ()), strict=False)
    values = {v: each for v, each in given if not isinstance(each, _compat.Tracer)}
    steady, needed, changed = _split(eqns, values, setting)
    if any(not each.aval.sharding.mesh.empty for eqn in steady for each in eqn.outvars):
        return list(eqns)
    if not needed or setting.purpose is not Purpose.compile:
        return changed

    sources = list(
        dict.fromkeys(v for e in steady for v in equations.variables(e.invars) if v in values)
    )
    part = _compat.jaxpr_of(sources, steady, needed, _compat.open_form(jaxpr))
    results = _compat.evaluate_now(
        part, [values[each] for each in sources], backends.CPU.first_device()
    )
    producers, names, constants = equations.producers_in(steady), {}, []
    in_loops = {
        v for e in changed if e.primitive is not FUSED for v in equations.variables(e.invars)
    }
    for old in needed:
        held = _Held(results.pop(0))
        if (
            producers[old].primitive is PREPARE and old not in in_loops
        ):  # whose bodies know its size
            form = Form(held.array)
            held = _Held(np.frombuffer(form.digest, np.uint8), form)
        names[old] = Var(old.aval.update(shape=held.array.shape))
        fields = {"invars": [], "outvars": [names[old]], "params": {"held": held}}
        constants.append(producers[old].replace(primitive=_CONSTANT, **fields))
    return equations.live(
        [*constants, *(equations.with_inputs(e, names) for e in changed)], outputs
    )


def _split(
    eqns: Sequence[Any], given: Iterable[Var], setting: Setting
) -> tuple[list[Any], list[Var], list[Any]]:
    """The equations that give our passes steady operands, those operands, and all equations.

    The first two are empty unless a filter is prepared, since XLA does the rest well enough.
    """
    given = list(given)
    sizes = _steady_sizes(eqns, given)
    eqns = filters.prepared(eqns, sizes, setting)
    sizes, producers = _steady_sizes(eqns, given), equations.producers_in(eqns)
    operands = (
        v for e in eqns if e.primitive in (FUSED, PROGRAM) for v in equations.variables(e.invars)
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
        if isinstance(v.aval, ShapedArray) and isinstance(v.aval.size, int)
    }
    for eqn in eqns:
        inputs = equations.variables(eqn.invars)
        if all(each in sizes for each in inputs) and _is_steady(eqn):
            sizes |= dict.fromkeys(eqn.outvars, max(map(sizes.__getitem__, inputs), default=0))
    return sizes


def _is_steady(eqn: Any) -> bool:
    """Whether it gives the same each time, and surely ends."""
    if (body := _compat.plain_body(eqn)) is not None:
        return all(map(_is_steady, body.eqns))
    is_plain = not eqn.effects and not any(_compat.jaxprs_in_params(eqn.params))
    return is_plain and eqn.primitive.name in _STEADY
