"""Which of the waves' values are written to memory. Any other is computed again where needed."""

import functools
from typing import Any

import numpy as np

from jaxconv._compat import Var
from jaxconv._rewrite import arithmetic, equations
from jaxconv._rewrite.flow import Flow, Wave, only_moves

# To compute a value again may take this many arrays, and this many operations.
_MAX_SOURCES = 2
_MAX_STEPS = 40


def stored_values(flow: Flow) -> set[Var]:
    stored = _needed_whole(flow)
    members: dict[Wave, list[Any]] = {wave: [] for wave in flow.passes}
    for eqn in flow.eqns:
        if (wave := flow.wave_of(eqn)) in members and not flow.is_sum(eqn):
            members[wave].append(eqn)
    for wave, eqns in members.items():
        stored |= _in_place_of_the_sums(flow, flow.passes[wave].outvars[0], eqns, stored)
    _add_costly(flow, stored)
    return stored


def is_used_later(flow: Flow, value: Var) -> bool:
    wave = flow.waves.get(value)
    return value in flow.outputs or any(flow.wave_of(user) != wave for user in flow.users[value])


def _needed_whole(flow: Flow) -> set[Var]:
    stored: set[Var] = set()
    for eqn in reversed(flow.eqns):
        inputs = equations.variables(eqn.invars)
        if eqn.primitive.name in arithmetic.COMPARISONS:
            # Two computations of a value may round differently, which a comparison would show.
            needs_them = all(
                equations.constant(each, flow.producers) is None for each in eqn.invars
            )
            needs_them &= eqn.invars[0] is not eqn.invars[1]
            needs_them |= not flow.wave_of(eqn)
        elif flow.wave_of(eqn):
            needs_them = only_moves(eqn) and (
                eqn.outvars[0] in stored or eqn.outvars[0] in flow.outputs
            )
        else:
            needs_them = True
        stored.update(inputs if needs_them else ())
    return stored | flow.outputs


def _in_place_of_the_sums(flow: Flow, sums: Var, members: list[Any], stored: set[Var]) -> set[Var]:
    """A pass must write something. Best is the last value through which all later uses go."""
    ancestors = {sums: [sums]}  # through which every path from the sums goes, in order
    for eqn in members:
        inputs = equations.variables(eqn.invars)
        paths = [ancestors[each] for each in inputs if each in ancestors and each not in stored]
        if paths:
            ancestors[eqn.outvars[0]] = [*functools.reduce(_common, paths), eqn.outvars[0]]
    later = [
        path for each, path in ancestors.items() if each not in stored and is_used_later(flow, each)
    ]
    shared = functools.reduce(_common, later) if later else []
    return set(
        [each for each in shared if each.aval.dtype.itemsize <= sums.aval.dtype.itemsize][-1:]
    )


def _common(a: list[Var], b: list[Var]) -> list[Var]:
    return [each for each in a if each in b]


def _add_costly(flow: Flow, stored: set[Var]) -> None:
    sources: dict[Var, set[Var]] = {}
    steps: dict[Var, set[Var]] = {}
    for eqn in flow.eqns:
        if eqn.primitive.name == "broadcast_in_dim" and not only_moves(eqn):
            sources[eqn.outvars[0]], steps[eqn.outvars[0]] = set(), set()
        if not flow.computes(eqn):
            continue
        (result,) = eqn.outvars
        whole = [v for v in equations.variables(eqn.invars) if v.aval.size == result.aval.size]
        sources[result] = set().union(*({v} if v in stored else sources.get(v, {v}) for v in whole))
        steps[result] = {result}.union(*(steps.get(v, ()) for v in whole if v not in stored))
        # A mask is a quarter of an array, and nothing that follows no image is worth reading twice.
        most = 1 if result.aval.dtype == np.bool_ or result not in flow.waves else _MAX_SOURCES
        is_costly = len(sources[result]) > most or len(steps[result]) > _MAX_STEPS
        if len(steps[result]) > 2 * _MAX_STEPS or (
            is_costly and (result not in flow.waves or is_used_later(flow, result))
        ):
            stored.add(result)
