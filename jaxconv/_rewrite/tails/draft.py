"""A head with its tail, and the equations that bring its arrays to it and back."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._core.operation import Spec
from jaxconv._core.tail import TAILED, Tail, Tailed
from jaxconv._core.task import Task
from jaxconv._lowering.decision import Route
from jaxconv._rewrite import equations
from jaxconv._rewrite.equations import Names
from jaxconv._rewrite.tails.heads import Head
from jaxconv._rewrite.tails.reader import Node, Reader
from jaxconv._rewrite.tails.sums import Sum
from jaxconv._rewrite.view import Role


@dataclasses.dataclass(frozen=True)
class Draft:
    reader: Reader
    head: Head
    steps: Tail
    operands: dict[str, Node]
    images: list[Node]  # that it writes
    sums: list[Sum]

    @functools.cached_property
    def work(self) -> Tailed:
        views, nodes = self.reader.flow.views, self.operands.values()
        by_sample = any(each.is_vector and self._spec(each)[0][0] > 1 for each in nodes) or any(
            not set(views[eqn.invars[0]].axes(Role.sample)) <= set(eqn.params["axes"])
            for eqn, _, _ in self.sums
        )
        count = max((each.place + 1 for each in self.sums), default=0)
        tail = dataclasses.replace(
            self.steps, names=tuple(self.operands), sums=count, by_sample=by_sample
        )
        specs = (*self.head.specs, *map(self._spec, nodes))
        return Tailed(self.head.work, tail.without_idle_roundings(), specs, self.head.is_product)

    def equations(self, route: Route) -> tuple[list[Any], Names]:
        inputs = [*self.head.inputs, *(each.atom for each in self.operands.values())]
        if self.steps.rectifies:  # so that nothing stores the pooled image for it
            inputs[0] = self.operands["input"].atom
        outputs = [*(each.atom for each in self.images), *(s.eqn.outvars[0] for s in self.sums)]
        like = self.reader.flow.passes[self.reader.wave]
        return equations.traced(functools.partial(self._run, route), inputs, outputs, like)

    def _spec(self, node: Node) -> Spec:
        work, result = self.head.work, self.reader.head
        if not node.is_vector:
            return work.result.shape if isinstance(work, Task) else result.aligned, result.dtype
        samples, _, channels = self.reader.wave.domain
        shape = samples if Role.sample in node.view.varying(node.aligned) else 1, channels
        return shape, node.dtype if node.dtype == result.dtype else np.dtype(np.float32)

    def _run(self, route: Route, *arrays: Array) -> list[Array]:
        own = (a.reshape(shape) for a, (shape, _) in zip(arrays, self.head.specs, strict=False))
        others = map(self._canonical, self.operands.values(), arrays[2:])
        results = TAILED.bind(*own, *others, work=self.work, route=route)
        images = (n.view.restored(each) for n, each in zip(self.images, results, strict=False))
        return [*images, *(self._restored(each, results[-1]) for each in self.sums)]

    def _canonical(self, node: Node, array: Array) -> Array:
        (shape, dtype), view = self._spec(node), node.view
        if node.is_vector:
            view = view.only({Role.channel} | view.varying(node.aligned))
        whole = jnp.broadcast_to(array.astype(dtype).reshape(node.aligned), view.shape)
        return view.canonical(whole, shape)

    def _restored(self, taken: Sum, totals: Array) -> Array:
        eqn, result = taken.eqn, taken.eqn.outvars[0].aval
        roles = {Role.channel, Role.sample} if self.work.tail.by_sample else {Role.channel}
        view = self.reader.flow.views[eqn.invars[0]].only(roles)
        found = view.summed(totals[:, taken.place], eqn.params["axes"])
        return (-found if taken.sign < 0 else found).reshape(result.shape).astype(result.dtype)
