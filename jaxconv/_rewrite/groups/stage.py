"""Gives the heads their fusion groups, on the CPU as programs and on CUDA as tails."""

from collections.abc import Sequence
from typing import Any

from jaxconv._compat import Var
from jaxconv._rewrite import equations, fused, log
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.groups import copies, programs, readings
from jaxconv._rewrite.groups.identities import Identities
from jaxconv._rewrite.groups.tails import attachment
from jaxconv._rewrite.setting import Setting


def with_groups(body: Body, setting: Setting, variable: set[Var]) -> Body:
    """`variable` are the inputs that are not constants."""
    body = readings.with_stored_maxima(body, setting)
    identities = Identities(body.eqns, variable)
    written = equations.producers_in(fused.as_written(body.eqns))
    finder = attachment.Tails if setting.is_for_cuda else programs.Programs
    find = finder(readings.read(body, identities.masks), setting, identities.left_to_xla, written)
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
            return grouped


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
