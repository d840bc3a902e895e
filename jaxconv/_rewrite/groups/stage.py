"""Gives the heads their fusion groups, as programs for the CPU or as generated CUDA kernels."""

from collections.abc import Collection, Sequence
from typing import Any

from jaxconv._compat import Var
from jaxconv._rewrite import equations, fused, log, steady
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.groups import copies, demand, generated, programs, readings
from jaxconv._rewrite.groups.identities import Identities
from jaxconv._rewrite.groups.layouts import Layouts
from jaxconv._rewrite.setting import Setting


def with_groups(
    body: Body, setting: Setting, variable: Collection[Var], unchanging: Collection[Var]
) -> Body:
    """`variable` are the inputs that are not constants, and XLA computes only once what follows
    from the `unchanging` ones.
    """
    body = readings.with_stored_maxima(body, setting)
    grouped, declined = _grouped(body, setting, variable, unchanging)
    if setting.is_for_cuda:
        layouts = Layouts(grouped, setting)
        if layouts.is_ours_faster:
            grouped = layouts.in_ours(grouped)
        else:
            grouped, declined = _grouped(layouts.in_xlas(body), setting, variable, unchanging)
    for call, reason in declined:
        log.set_aside(call, "lax", reason)
    return grouped


def _grouped(
    body: Body, setting: Setting, variable: Collection[Var], unchanging: Collection[Var]
) -> tuple[Body, list[tuple[Any, str]]]:
    """With the calls that stay apart, and why."""
    identities = Identities(body.eqns, set(variable))
    written = equations.producers_in(fused.as_written(body.eqns))
    finder = generated.GeneratedKernels if setting.is_for_cuda else programs.Programs
    read = readings.read(body, identities.masks)
    same = steady.values(read.eqns, unchanging)
    once = (e for e in read.eqns if not same.isdisjoint(e.outvars) and not equations.only_moves(e))
    left_to_xla = {*identities.left_to_xla, *map(id, (*once, *demand.mostly_unread(read)))}
    find = finder(read, setting, left_to_xla, written)
    contested: set[Var] = set()
    pinned: set[Var] = set()
    while True:
        grouped = _with_calls(body, find.calls(contested, pinned))
        last, every = copies.meeting(grouped)
        # Running XLA's side too costs nothing, so that is tried before a value is stored.
        if every - contested:
            contested |= every
        elif more := last - pinned or every - pinned:
            log.note(log.Rule.pinned)
            pinned |= more
        else:
            return grouped, find.declined


def _with_calls(body: Body, calls: Sequence[Any]) -> Body:
    """No two groups should need each other. If some do, only the last of those is left to XLA."""
    try:
        return body.with_equations(fused.in_place(body.eqns, calls, body.outputs))
    except LookupError:
        eqns = body.eqns
        taken: list[Any] = []
        for call in calls:
            with log.attempt("order a fusion group", "XLA runs it", call):
                eqns = fused.in_place(body.eqns, [*taken, call], body.outputs)
                taken.append(call)
        return body.with_equations(eqns)
