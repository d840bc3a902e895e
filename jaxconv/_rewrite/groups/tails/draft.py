"""A head with its tail, and the equations that bring its arrays to it and back."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._compat import Var
from jaxconv._core.operation import Spec
from jaxconv._core.tail import Tail, Tailed
from jaxconv._core.task import Task
from jaxconv._core.view import Role
from jaxconv._lowering.decision import Route
from jaxconv._lowering.kernel import Kernel
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.fused import Original
from jaxconv._rewrite.groups.tails.heads import Head
from jaxconv._rewrite.groups.tails.reader import Node, Reader
from jaxconv._rewrite.groups.tails.sums import Sum


@dataclasses.dataclass(frozen=True)
class Draft:
    reader: Reader
    head: Head
    steps: Tail
    operands: dict[str, Node]
    images: list[Node]  # that it writes
    sums: list[Sum]
    gated: Node | None  # z, if the operand `gate` is max(z, 0)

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
        types = [self.reader.flow.partial_type(each.eqn) for each in self.sums]
        widest = np.dtype(functools.reduce(jnp.promote_types, types) if types else np.float32)
        tail = tail.without_idle_roundings()
        return Tailed(self.head.work, tail, specs, self.head.is_product, widest)

    @property
    def inputs(self) -> list[Atom]:
        inputs = [*self.head.inputs, *(each.atom for each in self.operands.values())]
        if self.steps.rectifies:  # The kernel computes the pooled image, so nothing stores it.
            inputs[0] = self.operands["input"].atom
        return inputs

    def original(self, written: Mapping[Var, Any]) -> Original:
        """Its equations compare z with zero, so they may be given max(z, 0) in its place."""
        inputs = self.inputs
        if self.gated and not any(each is self.gated.atom for each in inputs):
            inputs[2 + list(self.operands).index("gate")] = self.gated.atom
        outputs = [*(each.atom for each in self.images), *(s.eqn.outvars[0] for s in self.sums)]
        return Original.between(inputs, outputs, written)

    def _spec(self, node: Node) -> Spec:
        work, result = self.head.work, self.reader.head
        if not node.is_vector:
            return work.result.shape if isinstance(work, Task) else result.aligned, result.dtype
        samples, _, channels = self.reader.group.sizes
        shape = samples if Role.sample in node.view.varying(node.aligned) else 1, channels
        return shape, node.dtype if node.dtype == result.dtype else np.dtype(np.float32)

    def run(self, route: Route, *arrays: Array) -> list[Array]:
        pairs = zip(self.head.operands(*arrays[:2]), self.head.specs, strict=True)
        own = (array.reshape(shape) for array, (shape, _) in pairs)
        others = map(self._canonical, self.operands.values(), arrays[2:])
        results = Kernel(self.work.head, self.work, route)(*own, *others, results=self.work.results)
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
        own = totals[:, taken.place].astype(self.reader.flow.partial_type(eqn))
        found = view.summed(own, eqn.params["axes"])
        return (-found if taken.sign < 0 else found).reshape(result.shape).astype(result.dtype)
