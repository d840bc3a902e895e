"""Turns the groups that the CPU's kernels run faster than XLA into programs."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from jaxconv._compat import Var
from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._lowering.decision import Basis, Purpose, Route
from jaxconv._lowering.routing import route
from jaxconv._rewrite import choice, equations, log
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.fused import Fused, Head, Original, head_in
from jaxconv._rewrite.groups import storage
from jaxconv._rewrite.groups.assembly import Assembly
from jaxconv._rewrite.groups.flow import Flow
from jaxconv._rewrite.groups.region import Region, regions
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import backends

_FASTER = "XLA would take more passes over memory, or slower ones"
_IN_CACHE = "the arithmetic after it runs while its result is in cache"
_SAME_BITS = "another kernel computes some of its values too, and must get the same bits"


class Programs:
    def __init__(
        self, body: Body, setting: Setting, left_to_xla: Collection[int], written: Mapping[Var, Any]
    ) -> None:
        """`written` has the user's own equation for each value."""
        self._flow, self._written = Flow(body, setting, left_to_xla), written
        self._candidates = functools.cache(self._build)
        self.declined: list[tuple[Any, str]] = []  # None is, since XLA's loops need no reason.

    def calls(self, contested: Collection[Var], pinned: Collection[Var]) -> list[Any]:
        """XLA should compute no `contested` value, and no call computes a `pinned` one unstored."""
        calls = []
        for first, call in self._candidates(frozenset(pinned)):
            assert isinstance(call.program, Assembly)
            if call.head:
                log.note(log.Rule.tail)
                calls.append(call.equation(first))
                continue
            is_contested = any(each.outvars[0] in contested for each in call.original.eqns)
            if choice.pays_alone(call.program.program, is_contested, self._links_kernels(call)):
                log.note(log.Rule.contested if is_contested else log.Rule.program)
                decided = Route(
                    backends.CPU, "program", Basis.planned, _SAME_BITS if is_contested else _FASTER
                )
                calls.append(dataclasses.replace(call, route=decided).equation(first))
        return calls

    def _links_kernels(self, call: Fused) -> bool:
        """Whether it makes an operand of a kernel, from images that kernels have written."""
        flow, (inputs, _, outputs) = self._flow, call.original
        size = max(each.aval.size for each in outputs)
        images = [each for each in equations.variables(inputs) if each.aval.size >= size]
        is_operand = any(head_in(user) for each in outputs for user in flow.users[each])
        return is_operand and bool(images) and all(map(self._is_written_by_us, images))

    def _is_written_by_us(self, image: Var) -> bool:
        flow = self._flow
        is_joined = choice.joins_on_our_threads(flow.producers.get(image))
        parts = equations.joined_parts(image, flow.producers) if is_joined else [image]
        return all(
            head_in(flow.producers.get(v)) or flow.groups.get(v) in flow.passes
            for v in equations.variables(parts)
        )

    def _build(self, pinned: frozenset[Var]) -> list[tuple[Any, Fused]]:
        """A call for each group that can have one, with the equation that gives it its name."""
        flow, found = self._flow, []
        for region, first in regions(flow, storage.stored_values(flow, pinned)):
            with log.attempt("build a fusion group", "XLA runs it", first):
                if region.ends and (call := self._call(region)):
                    found.append((flow.passes[region.group] if call.head else first, call))
        return found

    def _call(self, region: Region) -> Fused | None:
        after = self._flow.passes.get(region.group)
        if (head := head_in(after)) and (decided := self._route_with_a_tail(head)):
            tail = Assembly(region, after)
            pays = choice.pays_as_tail(tail.program)
            return Fused(head, tail, decided, self._original(tail)) if pays else None
        alone = Assembly(region)
        return Fused(None, alone, None, self._original(alone)) if alone.has_a_whole_array else None

    def _route_with_a_tail(self, head: Head) -> Route | None:
        work, purpose = head.work, self._flow.setting.purpose
        if isinstance(work, Task):
            decided = route(task := work.not_planar(), "cpu", purpose)
            return decided if coverage.takes_a_tail(task, decided) else None
        if work is None or purpose is Purpose.export:  # Every target in an export must last.
            return None
        log.note(log.Rule.pooling_tail)
        return Route(backends.CPU, work.target, Basis.planned, _IN_CACHE)

    def _original(self, assembly: Assembly) -> Original:
        return Original.between(assembly.inputs, assembly.outputs, self._written)
