"""Gives each head the longest tail that saves a pass over memory, if a trial finds that faster."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxconv._compat import Var
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.tail import IMAGES, VECTORS, Step
from jaxconv._lowering.routing import route_tailed
from jaxconv._rewrite import equations
from jaxconv._rewrite.equations import Atom, Names
from jaxconv._rewrite.flow import IMAGE_PASSES, Flow, only_moves
from jaxconv._rewrite.setting import Setting
from jaxconv._rewrite.tails import sums
from jaxconv._rewrite.tails.chain import chains
from jaxconv._rewrite.tails.draft import Draft
from jaxconv._rewrite.tails.heads import Head, head_of
from jaxconv._rewrite.tails.reader import Reader
from jaxconv._rewrite.tails.sums import Sum
from jaxconv._rewrite.view import Role


def attached(
    eqns: list[Any], outputs: Sequence[Atom], setting: Setting, ranks: set[int]
) -> tuple[list[Any], list[Atom]]:
    marked = ((eqn, name) for eqn in eqns if (name := setting.algorithm_of(eqn)))
    heads = {id(eqn): head for eqn, name in marked if (head := head_of(eqn, name, ranks))}
    others = {id(eqn) for eqn in eqns if id(eqn) in heads and eqn.primitive not in IMAGE_PASSES}
    flow = Flow(eqns, outputs, setting, others)
    members: dict[Any, list[Any]] = {wave: [] for wave in flow.passes}
    for eqn in eqns:
        members.get(flow.wave_of(eqn), []).append(eqn)

    added: dict[int, list[Any]] = {}  # by the equation that they replace
    names: Names = {}
    for wave, eqn in flow.passes.items():
        # With one pixel, an image could not be told from a vector.
        head = heads.get(id(eqn)) if wave.domain[Role.pixel] > 1 else None
        algorithm = str(setting.algorithm_of(eqn))
        draft = head and next(_drafts(Reader(flow, wave, names), head, members[wave]), None)
        platform, purpose = setting.platforms[0], setting.purpose
        if draft and (route := route_tailed(draft.work, platform, purpose, algorithm)):
            added[id(eqn)], new_names = draft.equations(route)
            names |= new_names
    every = (new for eqn in eqns for new in added.get(id(eqn), (eqn,)))
    results = equations.renamed(outputs, names)
    return equations.live([equations.with_inputs(each, names) for each in every], results), results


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
                    yield Draft(reader, head, tail, given, [end, kept] if step else [end], found)


def _is_needed_whole(reader: Reader, value: Var) -> bool:
    """Otherwise XLA has a loop of its own after it, which could do the same for nothing."""
    flow = reader.flow

    def needs_it(user: Any) -> bool:
        if only_moves(user):
            return _is_needed_whole(reader, user.outvars[0])
        wave = flow.wave_of(user)
        return not flow.computes(user) or (wave in flow.passes and wave != reader.wave)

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
        if value in flow.outputs or any(flow.wave_of(each) != reader.wave for each in users):
            return False
        if flow.is_sum(flow.producers[value]):
            return False
        waiting += [each.outvars[0] for each in users]
    return True
