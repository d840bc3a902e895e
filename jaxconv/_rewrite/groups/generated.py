"""Turns groups into generated CUDA kernels, where a trial finds those faster than XLA."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jaxconv._compat import Var
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.task import Task
from jaxconv._lowering.fused_routing import DeclinedError, Proposal, TooLargeError
from jaxconv._lowering.generated.work import Work, head_refusal
from jaxconv._lowering.trials.fused import FusedSubject, Written
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.fused import Fused, Head, Original, head_in
from jaxconv._rewrite.groups import storage
from jaxconv._rewrite.groups.assembly import Assembly
from jaxconv._rewrite.groups.flow import Flow, Group
from jaxconv._rewrite.groups.region import Region, regions
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import backends


@dataclasses.dataclass
class _Draft:
    group: Group
    first: Any  # the equation that gives the call its name
    call: Fused
    assembly: Assembly
    is_contested: bool = False  # whether XLA's own loop would have to store one more image

    @property
    def equation(self) -> Any:
        return self.call.equation(self.first)


class GeneratedKernels:
    def __init__(
        self, body: Body, setting: Setting, left_to_xla: Collection[int], written: Mapping[Var, Any]
    ) -> None:
        """`written` has the user's own equation for each value."""
        self._body, self._setting, self._written = body, setting, written
        self._left_to_xla = set(left_to_xla)
        self._flow = Flow(body, setting, self._left_to_xla)
        self._too_large: list[Group] = []
        self.declined: list[tuple[Any, str]] = []  # the last calls that stay apart, and why

    def calls(self, contested: Collection[Var], pinned: Collection[Var]) -> list[Any]:
        """XLA should compute no `contested` value, and no call computes a `pinned` one unstored."""
        compiled = self._compiled(contested, pinned)
        while sum(map(self._shorten, self._too_large)):
            self._flow = Flow(self._body, self._setting, self._left_to_xla)
            compiled = self._compiled(contested, pinned)
        calls = []
        for draft, proposal in compiled:
            with self._trying(draft):
                draft.call = dataclasses.replace(draft.call, route=proposal.route())
                log.note(log.Rule.contested if draft.is_contested else log.Rule.generated)
                calls.append(draft.equation)
        return calls

    def _compiled(
        self, contested: Collection[Var], pinned: Collection[Var]
    ) -> list[tuple[_Draft, Proposal]]:
        """All of them start to compile before any is waited for."""
        self.declined, self._too_large = [], []
        started, compiled = [], []
        for draft in self._drafts(contested, pinned):
            with self._trying(draft):
                started.append((draft, self._proposal(draft)))
        for draft, proposal in started:
            with self._trying(draft):
                proposal.wait()
                compiled.append((draft, proposal))
        return compiled

    @contextlib.contextmanager
    def _trying(self, draft: _Draft) -> Iterator[None]:
        with log.attempt("build a fusion group", "XLA runs it", draft.first):
            try:
                yield
            except DeclinedError as error:
                if draft.call.head:
                    self.declined.append((draft.equation, f"it is not fused: {error}"))
                if isinstance(error, TooLargeError):
                    self._too_large.append(draft.group)

    def _shorten(self, group: Group) -> bool:
        """Leaves the later half of its arithmetic to XLA. False if it has none."""
        flow = self._flow
        own = (each for each in flow.eqns if flow.group_of(each) == group)
        steps = [each for each in own if not equations.only_moves(each)]
        self._left_to_xla.update(map(id, steps[len(steps) // 2 :]))
        log.note(log.Rule.split)
        return bool(steps)

    def _drafts(self, contested: Collection[Var], pinned: Collection[Var]) -> list[_Draft]:
        flow, stored = self._flow, storage.stored_values(self._flow, pinned)
        found = {region.group: (region, first) for region, first in regions(flow, stored)}
        for group, after in flow.passes.items():
            found[group] = (
                found[group][0] if group in found else Region(flow, stored, group, ()),
                after,
            )
        drafts = []
        for region, first in found.values():
            with log.attempt("build a fusion group", "XLA runs it", first):
                has_head = region.group in flow.passes
                drafts.append(
                    self._after(region, first)
                    if has_head
                    else self._alone(region, first, contested)
                )
        return list(filter(None, drafts))

    def _after(self, region: Region, after: Any) -> _Draft | None:
        head, sums = head_in(after), after.outvars[0]
        assert head is not None
        if after.params["call"].route:  # The program's layout has left it to XLA.
            return None
        if isinstance(head.work, MaxPoolGradient):  # XLA's is slow even with nothing after it.
            region.compute_pooled(after.invars[1], self._flow.views[sums])
        elif not region.ends or not isinstance(head.work, Task) or head_refusal(head.work):
            return None
        assembly = Assembly(region, after)
        program, work = assembly.program, assembly.work
        replicas = math.prod(work.replicas) if isinstance(work, Task) else 1
        is_cut = any(program.results[i][1] == np.int32 for i in program.written)  # by float32
        if is_cut or replicas not in (1, program.domain.sizes[0]):
            return None
        return _Draft(region.group, after, self._call(head, assembly), assembly)

    def _alone(self, region: Region, first: Any, contested: Collection[Var]) -> _Draft | None:
        """XLA's own loops are bound by memory, so ours pays only if they would store more."""
        if not region.ends or not contested:
            return None
        assembly = Assembly(region)
        call = self._call(None, assembly)
        is_contested = any(each.outvars[0] in contested for each in call.original.eqns)
        pays = is_contested and assembly.has_a_whole_array
        return _Draft(region.group, first, call, assembly, True) if pays else None

    def _call(self, head: Head | None, assembly: Assembly) -> Fused:
        original = Original.between(assembly.inputs, assembly.outputs, self._written)
        return Fused(head, assembly, None, original)

    def _proposal(self, draft: _Draft) -> Proposal:
        setting, assembly, call = self._setting, draft.assembly, draft.call
        backend = backends.for_platform(setting.platforms[0])
        assert backend is not None
        inputs, _, outputs = call.original
        operands, results = (
            [(a.aval.shape, a.aval.dtype) for a in each] for each in (inputs, outputs)
        )
        work = Work(assembly.work, assembly.program, assembly.operand_specs)
        written = Written(operands, results, call.original.run, assembly.around, call.description)
        if setting.devices != 1 or setting.is_manual:
            work = work.share(setting.devices)
            written = Written.as_its_program(work, backend)
        may_part = call.head is not None and not call.head.needs_a_program
        subject = FusedSubject(work, backend, written, may_part, draft.is_contested)
        wanted = (
            work.head.algorithm
            if isinstance(work.head, Task)
            else setting.algorithm_of(draft.first)
        )
        return Proposal(subject, setting.platforms[0], setting.purpose, str(wanted))
