"""Hands each pass its filter in the form that costs least: as it lies, or prepared once."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxconv._compat import ShapedArray, Var
from jaxconv._core.problem import Pass
from jaxconv._core.task import FilterForm, Task
from jaxconv._lowering import coverage
from jaxconv._lowering.decision import Route
from jaxconv._lowering.kernel import PREPARE, kernel_of
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._runtime import backends
from jaxconv._runtime.backend import Candidate

_MOST_STAGED_TAPS = 64  # which then fit L1
LEAST_SHARERS = 3  # writing the form out and reading it back costs about one packing
_LEAST_SAVED_SHARE = 0.02
_LEAST_SAVED_CYCLES = 5000
_LEAST_CONSTANT_PACKING = 100  # cycles, which is less since no call makes a constant's form


def as_they_lie(body: Body) -> Body:
    """fprop reads a filter in PyTorch's order itself, which XLA would transpose on every call."""
    producers = equations.producers_in(body.eqns)

    def changed(eqn: Any) -> Any:
        if not (task := _task_of(eqn)) or task.pass_ is not Pass.fprop:
            return eqn
        source, order = _origin(eqn.invars[1], producers)
        taps = task.flops // (2 * task.result.size * task.w[-2])
        is_torchs = order == (*range(2, len(task.w)), 1, 0) and 1 < taps <= _MOST_STAGED_TAPS
        if not is_torchs or not task.may_transpose_filter or task.problem.rank > 3:
            return eqn
        ours = task.in_form(FilterForm.taps_last)
        plain, staged = _plan(task, _route(eqn)), _plan(ours, _route(eqn))
        if not plain or not staged or plain.full_name != staged.full_name:
            return eqn
        log.note(log.Rule.taps_last)
        return _with_filter(eqn, ours, source)

    return body.with_equations(equations.live(list(map(changed, body.eqns)), body.outputs))


def prepared(eqns: Sequence[Any], steady: Collection[Var], are_constants: bool) -> list[Any]:
    """Where that pays, and the filter is `steady` from run to run or has several uses."""
    producers = equations.producers_in(eqns)
    tasks = {id(eqn): task for eqn in eqns if (task := _task_of(eqn))}
    keys = {
        id(eqn): (*_origin(eqn.invars[1], producers), task.plain(task.pass_))
        for eqn in eqns
        if (task := tasks.get(id(eqn))) and equations.variables(eqn.invars[1:2])
    }
    uses = collections.Counter(keys.values())
    forms: dict[Any, list[Atom]] = {}
    result = []
    for eqn in eqns:
        key = keys.get(id(eqn))
        if key and (eqn.invars[1] in steady or uses[key] >= LEAST_SHARERS):
            if key not in forms:
                is_constant = are_constants and eqn.invars[1] in steady
                new, forms[key] = _preparation(eqn, tasks[id(eqn)], is_constant)
                result += new
            if forms[key]:
                log.note(log.Rule.prepared)
                eqn = _with_filter(eqn, tasks[id(eqn)].in_form(FilterForm.prepared), *forms[key])
        result.append(eqn)
    return result


def _task_of(eqn: Any) -> Task | None:
    """If it is a pass whose filter may take another form."""
    if not (kernel := kernel_of(eqn)) or not isinstance(task := kernel.head, Task):
        return None
    if task.pass_ is Pass.wgrad or task.form is FilterForm.prepared or task.dtype.kind == "c":
        return None
    return None if task.may_be_planar or task.replicas else task.not_planar()


def _route(eqn: Any) -> Route:
    return eqn.params["kernel"].route


def _plan(task: Task, decided: Route) -> Candidate | None:
    if not coverage.is_one_call(task.in_form(FilterForm.plain), decided):
        return None
    listed = coverage.candidates(task, backends.CPU, backends.CPU.first_device())
    named = (each for each in listed if each.is_named(decided.algorithm) and not each.refusal)
    return min(named, key=lambda each: each.cycles, default=None)


def _origin(w: Atom, producers: Mapping[Var, Any]) -> tuple[Atom, tuple[int, ...]]:
    """What it is a transpose of, and by which permutation."""
    source = equations.producer(w, producers)
    if not known.is_a(source, lax.transpose_p):
        return w, ()
    return source.invars[0], tuple(source.params["permutation"])


def _preparation(eqn: Any, task: Task, is_constant: bool) -> tuple[list[Any], list[Atom]]:
    """Its equations, and the plain filter and its form. Both are empty if it would not pay."""
    ours = task.plain(task.pass_).in_form(FilterForm.prepared)
    before, after = _plan(task, _route(eqn)), _plan(ours, _route(eqn))
    if not before or not after or not (after.facts["prepared_bytes"] and before.facts["filter"]):
        return [], []
    # Only the prepared plan is charged for fetching its filter, though the other must fetch w too.
    saved = max(before.cycles - after.cycles, before.facts["filter"])
    pays = saved >= max(_LEAST_SAVED_SHARE * before.cycles, _LEAST_SAVED_CYCLES)
    if not pays and not (is_constant and before.facts["filter"] >= _LEAST_CONSTANT_PACKING):
        return [], []

    size = after.facts["prepared_bytes"]

    def prepare(w: Array) -> list[Array]:
        if task.form is FilterForm.taps_last:
            w = w.transpose(*range(2, w.ndim), 1, 0)
        return [w, PREPARE.bind(w, task=ours, algorithm=_route(eqn).algorithm, size=size)]

    outputs = [Var(ShapedArray(task.w, task.dtype)), Var(ShapedArray((size,), np.uint8))]
    body = equations.traced(prepare, eqn.invars[1:2], outputs, eqn)
    return equations.inlined(body, eqn.invars[1:2], eqn)


def _with_filter(eqn: Any, task: Task, w: Atom, *form: Atom) -> Any:
    count = len(task.operands)
    inputs = [eqn.invars[0], w, *eqn.invars[2:count], *form, *eqn.invars[count:]]
    return dataclasses.replace(eqn.params["kernel"], head=task).in_place_of(
        eqn.replace(invars=inputs)
    )
