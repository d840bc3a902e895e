"""Gives each head the longest tail that saves a pass over memory, if a trial finds that faster."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from jaxconv._compat import Var
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.tail import IMAGES, VECTORS, Step
from jaxconv._core.view import Role
from jaxconv._lowering.routing import route_tailed
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.equations import Body, only_moves
from jaxconv._rewrite.fused import Fused, as_written, call_of, head_in
from jaxconv._rewrite.groups.flow import Flow
from jaxconv._rewrite.groups.tails import sums
from jaxconv._rewrite.groups.tails.chain import chains
from jaxconv._rewrite.groups.tails.draft import Draft
from jaxconv._rewrite.groups.tails.heads import Head, head_of
from jaxconv._rewrite.groups.tails.reader import Reader
from jaxconv._rewrite.groups.tails.sums import Sum
from jaxconv._rewrite.heads import dense
from jaxconv._rewrite.setting import Setting


class Tails:
    def __init__(
        self, body: Body, setting: Setting, left_to_xla: Collection[int], written: Mapping[Var, Any]
    ) -> None:
        """`written` has the user's own equation for each value."""
        ranks = dense.image_ranks(as_written(list(filter(call_of, body.eqns))))
        marked = ((eqn, name) for eqn in body.eqns if (name := setting.algorithm_of(eqn)))
        self._heads = {id(eqn): head for eqn, name in marked if (head := head_of(eqn, name, ranks))}
        others = {id(eqn) for eqn in body.eqns if id(eqn) in self._heads and not call_of(eqn)}
        self._flow, self._written = Flow(body, setting, left_to_xla, others), written
        self._members: dict[Any, list[Any]] = {group: [] for group in self._flow.passes}
        for eqn in body.eqns:
            self._members.get(self._flow.group_of(eqn), []).append(eqn)

    def calls(self, _contested: Collection[Var], pinned: Collection[Var]) -> list[Any]:
        """None of them computes a `pinned` value without storing it."""
        calls: list[Any] = []
        stored: set[Var] = set()
        for group, eqn in self._flow.passes.items():
            # With one pixel, an image could not be told from a vector.
            if id(eqn) not in self._heads or group.sizes[Role.pixel] == 1:
                continue
            with log.attempt("build a fusion group", "XLA runs it", eqn):
                if call := self._call(Reader(self._flow, group, stored), eqn, pinned):
                    log.note(log.Rule.cuda_tail)
                    calls.append(call)
                    stored.update(call.outvars)
        return calls

    def _call(self, reader: Reader, eqn: Any, pinned: Collection[Var]) -> Any:
        setting = self._flow.setting
        for draft in _drafts(reader, self._heads[id(eqn)], self._members[reader.group]):
            original = draft.original(self._written)
            hidden = equations.producers_in(original.eqns).keys() - original.outputs
            if hidden.isdisjoint(pinned):
                algorithm = str(setting.algorithm_of(eqn))
                route = route_tailed(
                    draft.work, setting.platforms[0], setting.purpose, algorithm, setting.devices
                )
                return route and Fused(head_in(eqn), draft, route, original).equation(
                    eqn, draft.inputs
                )
        return None


def _drafts(reader: Reader, head: Head, eqns: list[Any]) -> Iterator[Draft]:
    """The longest first."""
    flow = reader.flow
    summing = list(filter(flow.is_sum, eqns))
    values = [each.outvars[0] for each in reversed(eqns) if not flow.is_sum(each)]
    is_pooling = isinstance(head.work, MaxPoolGradient)
    pooled = reader.node(head.inputs[0], reader.head.view) if is_pooling else None
    for value in (*values, reader.head.atom):
        end = reader.node(value)
        if end.atom is not value or end.dtype != reader.head.dtype:
            continue
        saves = is_pooling if value is reader.head.atom else _is_needed_whole(reader, value)
        for chain in chains(reader, end):
            found, operands = sums.taken(reader, summing, end, chain.operands)
            if not found and not saves:
                break
            given = {name: node for name in (*VECTORS, *IMAGES) if (node := operands.get(name))}
            rectifies = bool(pooled and chain.rectified and pooled.key == chain.rectified.key)
            for step, kept in ((Step.none, end), *chain.before.items()):
                if kept.dtype == end.dtype and _suffice(reader, {value, kept.atom}, found):
                    tail = dataclasses.replace(chain.tail, keeps_before=step, rectifies=rectifies)
                    images = [end, kept] if step else [end]
                    yield Draft(reader, head, tail, given, images, found, chain.gated)


def _is_needed_whole(reader: Reader, value: Var) -> bool:
    """Otherwise XLA has a loop of its own after it, which could do the same for nothing."""
    flow = reader.flow

    def needs_it(user: Any) -> bool:
        if only_moves(user):
            return _is_needed_whole(reader, user.outvars[0])
        group = flow.group_of(user)
        return not flow.computes(user) or (group in flow.passes and group != reader.group)

    return value in flow.outputs or any(map(needs_it, flow.users[value]))


def _suffice(reader: Reader, written: Collection[Var], taken: Sequence[Sum]) -> bool:
    """Whether whatever else needs the head's result can get it from the written values."""
    flow = reader.flow
    waiting, seen = [reader.head.atom], {*written, *(each.eqn.outvars[0] for each in taken)}
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        users = flow.users[value]
        if value in flow.outputs or any(flow.group_of(each) != reader.group for each in users):
            return False
        if flow.is_sum(flow.producers[value]):
            return False
        waiting += [each.outvars[0] for each in users]
    return True
