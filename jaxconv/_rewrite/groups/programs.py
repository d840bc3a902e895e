"""Turns the groups that the CPU's kernels run faster than XLA into programs."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

from jaxconv._compat import Var
from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.routing import route
from jaxconv._rewrite import choice, log
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.fused import Fused, Original
from jaxconv._rewrite.groups import storage
from jaxconv._rewrite.groups.assembly import Assembly
from jaxconv._rewrite.groups.flow import Flow, Group
from jaxconv._rewrite.groups.region import Region
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import backends

_ALONE = "XLA would take more passes over memory, or slower ones"


class Programs:
    def __init__(
        self, body: Body, setting: Setting, left_to_xla: Collection[int], written: Mapping[Var, Any]
    ) -> None:
        """`written` has the user's own equation for each value."""
        self._flow, self._written = Flow(body, setting, left_to_xla), written

    def calls(self, pinned: Collection[Var]) -> list[Any]:
        """None of them computes a `pinned` value without storing it."""
        flow, stored = self._flow, storage.stored_values(self._flow, pinned)
        groups: dict[Group, list[Any]] = collections.defaultdict(list)
        for eqn in flow.eqns:
            if (group := flow.group_of(eqn)) and (flow.is_sum(eqn) or eqn.outvars[0] in stored):
                groups[group].append(eqn)
        calls: list[Any] = []
        for group, members in groups.items():
            with log.attempt("build a fusion group", "XLA runs it", members[0]):
                calls += filter(
                    None, [self._call(Region(flow, stored, group, members), members[0])]
                )
        return calls

    def _call(self, region: Region, first: Any) -> Any:
        if not region.ends:
            return None
        if (after := self._flow.passes.get(region.group)) is not None:
            head = after.params["call"].head
            assert isinstance(head.work, Task)
            decided = route(task := head.work.not_planar(), "cpu", self._flow.setting.purpose)
            if coverage.takes_a_tail(task, decided):
                tail = Assembly(region, after)
                if not tail.is_sound or not choice.pays_as_tail(tail.program):
                    return None
                log.note(log.Rule.tail)
                return Fused(head, tail, decided, self._original(tail)).equation(after)
        alone = Assembly(region)
        if not alone.is_sound or not choice.pays_alone(alone.program):
            return None
        log.note(log.Rule.program)
        decided = Route(backends.CPU, "program", Basis.planned, _ALONE)
        return Fused(None, alone, decided, self._original(alone)).equation(first)

    def _original(self, assembly: Assembly) -> Original:
        return Original.between(assembly.inputs, assembly.outputs, self._written)
