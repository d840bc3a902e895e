"""Takes a jaxpr and those inside it through the stages. One with nothing of ours is left alone."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxconv import _compat
from jaxconv._compat import ClosedJaxpr, Jaxpr, Var
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._rewrite import constants, equations, fused, log, opening, steady
from jaxconv._rewrite.emit import (
    audit,
    concatenations,
    filters,
    frames,
    hoisting,
    ordering,
    overwriting,
    zero_points,
)
from jaxconv._rewrite.emit import stage as emit
from jaxconv._rewrite.equations import Body, Names
from jaxconv._rewrite.groups import stage as groups
from jaxconv._rewrite.heads import stage as heads
from jaxconv._rewrite.invariants import Invariants
from jaxconv._rewrite.setting import Setting


def rewritten(jaxpr: Any, setting: Setting, keeps_marks: bool = False) -> Any:
    return _Walk(keeps_marks).parameter(jaxpr, setting)


def stages(jaxpr: Any, setting: Setting) -> Iterator[tuple[str, Body]]:
    """The program after each stage before the last. A stage that fails changes nothing."""
    inputs, given = _compat.open_form(jaxpr).invars, constants.of(jaxpr)
    unchanging = {*given, *inputs[: setting.steady_inputs]}
    steps: list[tuple[str, Callable[[Body], Body], bool]] = [
        ("opening", opening.opened, not setting.keeps_order),
        ("loops", lambda body: steady.out_of_loops(body, setting), not setting.keeps_order),
        ("merging", opening.merged, setting.fuses),
        ("constants", lambda body: steady.folded(body, given, setting), True),
        ("heads", lambda body: heads.with_heads(body, setting, given, unchanging), True),
        (
            "groups",
            lambda body: groups.with_groups(body, setting, inputs, unchanging),
            setting.fuses,
        ),
    ]
    body = Body.of(jaxpr)
    for name, step, is_due in steps:
        with log.attempt(f"run the stage {name!r} of its rewrite", "that stage is left out"):
            body = step(body) if is_due else body
        yield name, body


class _Walk:
    """A jaxpr that is called many times is looked at once."""

    def __init__(self, keeps_marks: bool) -> None:
        self._keeps_marks = keeps_marks
        self._layout = ProgramLayout()
        self._jaxpr = functools.cache(self._rewrite)
        self._has_ours = functools.cache(self._find_ours)

    def parameter(self, value: Any, setting: Setting) -> Any:
        """Takes any parameter of an equation, and returns the same object if nothing changes."""
        if isinstance(value, tuple | list):
            items = [self.parameter(item, setting) for item in value]
            return getattr(value, "_make", type(value))(items) if _any_new(items, value) else value
        return self._jaxpr(value, setting) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    def _rewrite(self, jaxpr: Any, setting: Setting) -> Any:
        body, invariants = Body.of(jaxpr), None
        if has_ours := self._has_ours(jaxpr, setting):
            for name, body in stages(jaxpr, setting):
                if log.is_strict():
                    invariants = invariants or Invariants(body)
                    invariants.check(name, body)
        given, inputs = constants.of(jaxpr), _compat.open_form(jaxpr).invars
        lasting = [*given, *(v for i, v in enumerate(inputs) if i in setting.lasting_inputs)]
        body, has_hoisted = self._emitted(body, setting, steady.values(body.eqns, lasting))
        if setting.is_alone_on_cpu and (has_ours or has_hoisted):
            with log.attempt("read quantised images in place", "XLA copies them"):
                body = zero_points.taken(body, lasting)
            with log.attempt("prepare the filters", "each call packs its own"):
                body = hoisting.with_constants(filters.as_they_lie(body), given, setting)
            with log.attempt("read cached frames apart", "they are joined to their clip"):
                body = frames.apart(body)
            with log.attempt("take the concatenations", "XLA runs them"):
                body = concatenations.taken(body, given)
            with log.attempt("order the gradients", "XLA orders them"):
                body = ordering.wgrads_last(body)
            with log.attempt("overwrite operands", "each program writes a new array"):
                body = overwriting.in_place(body)
        if invariants:
            invariants.check("emit", body, is_emitted=True)
        is_same = not _any_new(body.eqns, jaxpr.eqns)
        return jaxpr if is_same else _compat.with_equations(jaxpr, list(body.eqns), body.outputs)

    def _find_ours(self, jaxpr: Any, setting: Setting) -> bool:
        """Among its own equations, those of its plain calls, and those that leave its loops."""
        return any(
            heads.is_rerouted(eqn, setting)
            or (
                fused.is_kernel(eqn)
                and setting.fuses
                and any(map(setting.algorithm_of, jaxpr.eqns))
            )
            or (not setting.keeps_order and len(steady.before_loop(eqn, setting)) > 1)
            or (
                (body := _compat.plain_body(eqn)) is not None
                and self._has_ours(body, setting.inside(eqn))
            )
            for eqn in jaxpr.eqns
        )

    def _emitted(self, body: Body, setting: Setting, lasting: set[Var]) -> tuple[Body, bool]:
        """With whether any work has left a loop."""
        eqns: list[Any] = []
        names: Names = {}
        has_hoisted = False
        for eqn in (equations.with_inputs(each, names) for each in body.eqns):
            if not fused.call_of(eqn):
                *hoisted, eqn = self._with_bodies(eqn, setting, lasting)
                eqns += [*hoisted, eqn]
                has_hoisted |= bool(hoisted)
                continue
            new, results = emit.emitted(eqn, setting, self._layout)
            if audit.auditor.value:
                check, results = audit.audited(eqn, results)
                new.append(check)
            eqns += new
            names |= results
        if not self._keeps_marks:
            eqns = list(map(equations.unmarked, eqns))
        return Body(body.inputs, eqns, equations.renamed(body.outputs, names)), has_hoisted

    def _with_bodies(self, eqn: Any, setting: Setting, lasting: set[Var]) -> list[Any]:
        """With the jaxprs inside it rewritten. If it is a loop, what leaves it comes first."""
        if not any(_compat.jaxprs_in_params(eqn.params)):
            return [eqn]
        places = hoisting.lasting_operands(eqn, lasting)
        inside = dataclasses.replace(setting.inside(eqn), lasting_inputs=places)
        params = {name: self.parameter(value, inside) for name, value in eqn.params.items()}
        if not _any_new(list(params.values()), list(eqn.params.values())):
            return [eqn]
        eqns = [eqn.replace(params=params)]
        if setting.is_alone_on_cpu:
            with log.attempt("move work out of a loop", "it runs in every turn", eqn):
                eqns = hoisting.before_loop(eqns[0], places)
        return eqns


def _any_new(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=True))
