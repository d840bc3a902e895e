"""Has a layer's wgrad wait for its dgrad, so that an optimiser can update the filter in place.

The update needs only wgrad. Unless it must also follow dgrad, XLA copies the filter for that pass.
"""

import dataclasses
from typing import Any

from jaxconv._compat import Var
from jaxconv._core.problem import Pass
from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._lowering.kernel import kernel_of
from jaxconv._rewrite import choice, equations, log
from jaxconv._rewrite.equations import Atom, Body


def wgrads_last(body: Body) -> Body:
    """No dgrad that follows from any wgrad is waited for, so no two passes wait for each other."""
    inputs, late = set(equations.variables(body.inputs)), set[Var]()
    producers = equations.producers_in(body.eqns)

    def source(array: Atom) -> Var | None:
        while (eqn := equations.producer(array, producers)) and equations.only_moves(eqn):
            array = eqn.invars[0]
        return next(iter(equations.variables([array])), None)

    dgrads: dict[Var | None, Any] = {}  # by their dy
    for eqn in body.eqns:
        if _task(eqn, Pass.wgrad) or not late.isdisjoint(equations.variables(eqn.invars)):
            late.update(eqn.outvars)
        elif _task(eqn, Pass.dgrad) and source(eqn.invars[1]) in inputs:
            dgrads[source(eqn.invars[0])] = eqn

    def ordered(eqn: Any) -> Any:
        task = _task(eqn, Pass.wgrad)
        if not task or not (dgrad := dgrads.get(source(eqn.invars[1]))):
            return eqn
        kernel = eqn.params["kernel"]
        is_plain = kernel.is_plain and not task.may_be_planar and not task.replicas
        if not is_plain or not coverage.is_one_call(task, kernel.route):
            return eqn
        if not choice.spares_a_copy(task.result.size):
            return eqn
        log.note(log.Rule.wgrad_last)
        token = min(dgrad.outvars, key=lambda each: each.aval.size)
        waiting = dataclasses.replace(kernel, waits=True)
        return waiting.in_place_of(eqn.replace(invars=[*eqn.invars, token]))

    return body.with_equations(equations.live(list(map(ordered, body.eqns)), body.outputs))


def _task(eqn: Any, pass_: Pass) -> Task | None:
    task = kernel.head if (kernel := kernel_of(eqn)) else None
    return task if isinstance(task, Task) and task.pass_ is pass_ else None
