"""Computes only once what our passes need and what does not change: before a loop, or now."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxconv import _compat
from jaxconv._compat import Var
from jaxconv._lowering.decision import Purpose
from jaxconv._lowering.kernel import KERNEL, PREPARE, kernel_of
from jaxconv._rewrite import constants, equations, log
from jaxconv._rewrite.emit import filters
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime.forms import Form


def lasting_operands(loop: Any, lasting: set[Var]) -> tuple[int, ...]:
    """The places of those steady operands from which a filter is worth preparing before the loop.

    A loop that may turn only once or twice gains only from the `lasting` values, which are
    constants or outlast a long loop around it.
    """
    _, operands = equations.loop_body(loop) or (None, [])
    turns = loop.params.get("length", 0)
    is_long = isinstance(turns, int) and turns >= filters.LEAST_SHARERS
    places = enumerate(operands)
    return tuple(i for i, v in places if is_long or lasting.issuperset(equations.variables([v])))


def before_loop(loop: Any, lasting: Sequence[int]) -> list[Any]:
    """The equations that leave its body, and then the loop. Any other equation comes back alone."""
    if not (found := equations.loop_body(loop)):
        return [loop]
    closed, operands = found
    body, inputs = Body.of(closed), _compat.open_form(closed).invars[: len(operands)]
    steady, needed, eqns = _split(body.eqns, (inputs[place] for place in lasting), False)
    if not needed:
        return [loop]
    log.note(log.Rule.hoisted)
    return equations.before_loop(loop, Body(inputs, steady, needed), body.with_equations(eqns))


def with_constants(body: Body, given: constants.Values, setting: Setting) -> Body:
    """What our passes need and what follows from the `given` constants becomes more of them."""
    steady, needed, changed = _split(body.eqns, given, setting.purpose is Purpose.compile)
    part = Body(list(given), steady, needed)
    if not constants.may_compute(part):
        return body
    if not needed or setting.purpose is not Purpose.compile:
        return body.with_equations(changed)

    log.note(log.Rule.constant)
    producers, arrays, results = equations.producers_in(steady), constants.computed(part, given), {}
    in_loops = {
        v for e in changed if e.primitive is not KERNEL for v in equations.variables(e.invars)
    }
    for value in needed:
        results[value] = constants.Held(arrays.pop(0))
        # The body of a loop knows the size of its operand, so it cannot take a digest.
        if producers[value].primitive is PREPARE and value not in in_loops:
            form = Form(results[value].array)
            results[value] = constants.Held(np.frombuffer(form.digest, np.uint8), form)
    return constants.in_place(body.with_equations(changed), results)


def _split(
    eqns: Sequence[Any], given: Iterable[Var], are_constants: bool
) -> tuple[list[Any], list[Var], list[Any]]:
    """The equations that give our passes steady operands, those operands, and all equations.

    The first two are empty unless a filter is prepared, since XLA does the rest well enough.
    """
    given = list(given)
    sizes = _steady_sizes(eqns, given)
    eqns = filters.prepared(eqns, sizes, are_constants)
    sizes, producers = _steady_sizes(eqns, given), equations.producers_in(eqns)
    kernels = [e for e in eqns if (kernel := kernel_of(e)) and not kernel.is_plain]
    operands = (v for each in kernels for v in equations.variables(each.invars))
    forms = [
        each.outvars[0] for each in eqns if each.primitive is PREPARE and each.outvars[0] in sizes
    ]
    if not forms:
        return [], [], eqns
    # A broadcast is cheaper to make than to read, but a filter that has grown is not.
    prepared = {producers[each].invars[0] for each in forms}
    others = (
        v for v in operands if v in producers and (v in prepared or v.aval.size <= sizes.get(v, 0))
    )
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
        if eqn.primitive is constants.CONSTANT:
            sizes[eqn.outvars[0]] = eqn.outvars[0].aval.size
        elif all(each in sizes for each in inputs) and _is_steady(eqn):
            sizes |= dict.fromkeys(eqn.outvars, max(map(sizes.__getitem__, inputs), default=0))
    return sizes


def _is_steady(eqn: Any) -> bool:
    return (
        eqn.primitive is PREPARE
        or equations.is_pure(eqn)
        or ((body := _compat.plain_body(eqn)) is not None and all(map(_is_steady, body.eqns)))
    )
