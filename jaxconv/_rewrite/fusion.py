"""Turns the waves that we run faster than XLA into programs. The others keep their equations."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

from jaxconv._lowering import coverage
from jaxconv._lowering.routing import route
from jaxconv._rewrite import choice, equations, storage
from jaxconv._rewrite.assembly import Assembly
from jaxconv._rewrite.equations import Atom, Names
from jaxconv._rewrite.flow import Flow, Wave
from jaxconv._rewrite.region import Region, UnfusibleError
from jaxconv._rewrite.setting import Setting


def fused(
    eqns: list[Any], outputs: Sequence[Atom], setting: Setting
) -> tuple[list[Any], list[Atom]]:
    flow = Flow(eqns, outputs, setting)
    stored = storage.stored_values(flow)
    waves: dict[Wave, list[Any]] = collections.defaultdict(list)
    for eqn in eqns:
        if (wave := flow.wave_of(eqn)) and (flow.is_sum(eqn) or eqn.outvars[0] in stored):
            waves[wave].append(eqn)

    added: dict[int, list[Any]] = {}  # by the equation that they go before
    names: Names = {}
    for wave, members in waves.items():
        with contextlib.suppress(UnfusibleError):
            if assembly := _assembled(Region(flow, stored, wave, members), setting):
                added[id(members[0])], new_names = assembly.equations(members[0])
                names |= new_names
    every = (new for eqn in eqns for new in (*added.get(id(eqn), ()), eqn))
    results = equations.renamed(outputs, names)
    try:
        return equations.live(
            [equations.with_inputs(each, names) for each in every], results
        ), results
    except LookupError:  # two views of the same arrays, each of which needs the other's results
        return eqns, list(outputs)


def _assembled(region: Region, setting: Setting) -> Assembly | None:
    if not region.ends:
        return None
    if (after := region.flow.passes.get(region.wave)) is not None:
        task = after.params["task"].not_planar()
        if coverage.takes_a_tail(task, route(task, "cpu", setting.purpose)):
            tail = Assembly(region, after)
            return tail if choice.pays_as_tail(tail.program) else None
    alone = Assembly(region)
    return alone if choice.pays_alone(alone.program) else None
