"""Gives each head the longest tail that saves a pass over memory, if a trial finds that faster."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core.epilogue import Epilogue
from jaxconv._core.operation import TYPES, Spec
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.tail import IMAGES, TAILED, VECTORS, Step, Tail, Tailed
from jaxconv._core.task import Task
from jaxconv._lowering.decision import Route
from jaxconv._lowering.routing import route_tailed
from jaxconv._rewrite import equations, pooling
from jaxconv._rewrite.equations import Atom, Names
from jaxconv._rewrite.flow import Flow, only_moves
from jaxconv._rewrite.setting import Setting
from jaxconv._rewrite.tails import sums
from jaxconv._rewrite.tails.chain import chains
from jaxconv._rewrite.tails.reader import Node, Reader
from jaxconv._rewrite.tails.sums import Sum
from jaxconv._rewrite.view import Role


def attached(
    eqns: list[Any], outputs: Sequence[Atom], setting: Setting
) -> tuple[list[Any], list[Atom]]:
    flow = Flow(eqns, outputs, setting)
    members: dict[Any, list[Any]] = {wave: [] for wave in flow.passes}
    for eqn in eqns:
        members.get(flow.wave_of(eqn), []).append(eqn)

    added: dict[int, list[Any]] = {}  # by the equation that they replace
    names: Names = {}
    for wave, eqn in flow.passes.items():
        if not (algorithm := setting.algorithm_of(eqn)) or not (head := _head(eqn, wave.domain[0])):
            continue
        if draft := next(_drafts(Reader(flow, wave, names), head, members[wave]), None):
            route = route_tailed(draft.work, setting.platforms[0], setting.purpose, algorithm)
            if route is not None:
                added[id(eqn)], new_names = draft.equations(route)
                names |= new_names
    every = (new for eqn in eqns for new in added.get(id(eqn), (eqn,)))
    results = equations.renamed(outputs, names)
    return equations.live([equations.with_inputs(each, names) for each in every], results), results


def _head(eqn: Any, samples: int) -> Task | MaxPoolGradient | None:
    if eqn.primitive is lax.select_and_scatter_add_p:
        return pooling.plain_gradient(eqn)
    task: Task = eqn.params["task"]
    is_plain = task.epilogue == Epilogue(task.dtype) and task.problem.has_zeros
    if not is_plain or task.replicas or task.is_empty or task.dtype.name not in TYPES:
        return None
    return task.with_leading_axes((), (samples,))


def _drafts(reader: Reader, head: Task | MaxPoolGradient, eqns: list[Any]) -> Iterator["_Draft"]:
    """The longest first."""
    flow = reader.flow
    summing = list(filter(flow.is_sum, eqns))
    values = [each.outvars[0] for each in reversed(eqns) if not flow.is_sum(each)]
    for value in (*values, reader.head.atom):
        end = reader.node(value)
        if end.atom is not value or end.dtype != reader.head.dtype:
            continue
        for chain in chains(reader, end):
            found, operands = sums.taken(reader, summing, end, chain.operands)
            is_pooling = value is reader.head.atom and isinstance(head, MaxPoolGradient)
            saves = value is not reader.head.atom and _is_needed_whole(flow, value)
            if not (found or saves or is_pooling):
                break
            given = {name: node for name in (*VECTORS, *IMAGES) if (node := operands.get(name))}
            for step, kept in ((Step.none, end), *chain.before.items()):
                if kept.dtype == end.dtype and _suffice(reader, {value, kept.atom}, found):
                    tail = dataclasses.replace(chain.tail, keeps_before=step)
                    images = [end, kept] if step else [end]
                    yield _Draft(reader, head, tail, given, images, found)


def _is_needed_whole(flow: Flow, value: Var) -> bool:
    """Otherwise XLA has a loop of its own after it, which could do the same for nothing."""
    return value in flow.outputs or any(
        _is_needed_whole(flow, user.outvars[0]) if only_moves(user) else not flow.computes(user)
        for user in flow.users[value]
    )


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


@dataclasses.dataclass(frozen=True)
class _Draft:
    reader: Reader
    head: Task | MaxPoolGradient
    steps: Tail
    operands: dict[str, Node]
    images: list[Node]  # that it writes
    sums: list[Sum]

    @functools.cached_property
    def work(self) -> Tailed:
        specs = list(map(self._spec, self.operands.values()))
        views = self.reader.flow.views
        by_sample = any(len(shape) == 2 and shape[0] > 1 for shape, _ in specs) or any(
            not set(views[eqn.invars[0]].axes(Role.sample)) <= set(eqn.params["axes"])
            for eqn, _, _ in self.sums
        )
        count = max((each.index + 1 for each in self.sums), default=0)
        tail = dataclasses.replace(
            self.steps, names=tuple(self.operands), sums=count, by_sample=by_sample
        )
        if isinstance(self.head, Task):
            own = [(each.shape, each.dtype) for each in self.head.operands]
        else:
            own = [(each.aval.shape, each.aval.dtype) for each in self._head_inputs]
        return Tailed(self.head, tail, (*own, *specs))

    def equations(self, route: Route) -> tuple[list[Any], Names]:
        inputs = [*self._head_inputs, *(each.atom for each in self.operands.values())]
        outputs = [*(each.atom for each in self.images), *(s.eqn.outvars[0] for s in self.sums)]
        return equations.traced(functools.partial(self._run, route), inputs, outputs, self._eqn)

    @property
    def _eqn(self) -> Any:
        return self.reader.flow.passes[self.reader.wave]

    @property
    def _head_inputs(self) -> list[Atom]:
        return list(self._eqn.invars[:: 1 if isinstance(self.head, Task) else -1])

    def _spec(self, node: Node) -> Spec:
        result = self.reader.head
        if not node.is_vector:
            return self.head.result.shape if isinstance(
                self.head, Task
            ) else result.aligned, result.dtype
        samples, _, channels = self.reader.wave.domain
        shape = samples if Role.sample in node.view.varying(node.aligned) else 1, channels
        return shape, node.dtype if node.dtype == result.dtype else np.dtype(np.float32)

    def _run(self, route: Route, *arrays: Array) -> list[Array]:
        work = self.work
        own = (each.reshape(spec[0]) for each, spec in zip(arrays[:2], work.operands, strict=False))
        others = map(self._canonical, self.operands.values(), arrays[2:])
        results = TAILED.bind(*own, *others, work=work, route=route)
        images = (
            node.view.restored(each) for node, each in zip(self.images, results, strict=False)
        )
        return [*images, *(self._restored(each, results[-1]) for each in self.sums)]

    def _canonical(self, node: Node, array: Array) -> Array:
        (shape, dtype), view = self._spec(node), node.view
        if node.is_vector:
            view = view.only({Role.channel} | view.varying(node.aligned))
        whole = jnp.broadcast_to(array.astype(dtype).reshape(node.aligned), view.shape)
        return view.canonical(whole, shape)

    def _restored(self, taken: Sum, totals: Array) -> Array:
        eqn, (result,) = taken.eqn, taken.eqn.outvars
        roles = {Role.channel, Role.sample} if self.work.tail.by_sample else {Role.channel}
        found = (
            self.reader.flow.views[eqn.invars[0]]
            .only(roles)
            .summed(totals[:, taken.index], eqn.params["axes"])
        )
        return (
            (-found if taken.sign < 0 else found)
            .reshape(result.aval.shape)
            .astype(result.aval.dtype)
        )
