"""A trial of a kernel with its tail, against XLA's compilation of the same arithmetic."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.operation import Spec
from jaxconv._core.problem import Pass
from jaxconv._core.tail import Tailed
from jaxconv._core.task import Task
from jaxconv._lowering import tails
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.trials import samples
from jaxconv._lowering.trials.subjects import LOOSEST, Function, PassSubject, Subject
from jaxconv._runtime.backend import Backend

APART = "apart"  # our pass by itself, and then XLA's loops


@dataclasses.dataclass(frozen=True)
class TailedSubject(Subject):
    work: Tailed
    backend: Backend

    def __str__(self) -> str:
        shapes = (f"{dtype}[{'x'.join(map(str, shape))}]" for shape, dtype in self.work.operands)
        head = self.work.head
        attributes = self.work.tail.attributes() | (
            {} if isinstance(head, Task) else head.attributes()
        )
        given = (f"{name}={value}" for name, value in attributes.items() if value)
        return " ".join(
            [
                "tailed product" if self.work.is_product else "tailed",
                str(self._pass or self.work.name),
                *shapes,
                *given,
            ]
        )

    @property
    def operands(self) -> list[Spec]:
        head = self._pass.operands if self._pass else self.work.operands[:2]
        return [*head, *map(self._spec, self.work.operands[2:])]

    @property
    def results(self) -> list[Spec]:
        return list(map(self._spec, self.work.results))

    @property
    def promised_error(self) -> float:
        """XLA may leave out a rounding between two steps."""
        return max(LOOSEST, float(jnp.finfo(self.work.image[1]).eps))

    def candidates(self, device: Any) -> dict[str, float]:
        listed = tails.eligible(self.work, self.backend, device)
        costs = {each.full_name: each.cycles for each in listed if each.may_win}
        may_part = self._pass and not self.work.is_product
        return costs | ({APART: min(costs.values())} if may_part else {})

    def function(self, algorithm: str) -> Function:
        ours = functools.partial(tails.call, Route(self.backend, algorithm, Basis.asked), self.work)

        def in_the_users_layout(*arrays: Array) -> list[Array]:
            rest = list(map(self._channels_last, arrays[2:]))
            if algorithm in ("xla", APART):
                first = self.work.tail.pooled(arrays[0], *rest)
                (v,) = self._head(algorithm)(first, arrays[1])
                results = self.work.tail.reference(self._channels_last(v), *rest)
            else:
                head = self._pass.channels_last(arrays[:2]) if self._pass else arrays[:2]
                results = ours(*head, *rest)
            return [each.transpose(self._order(each.shape)) for each in results]

        return in_the_users_layout

    def sample(self, index: int, device: Any) -> Array:
        """Sums of these are exact, so both sides meet a kink alike."""
        return samples.coarse(super().sample(index, device))

    @functools.cached_property
    def _pass(self) -> PassSubject | None:
        head = self.work.head
        return PassSubject.of(head, self.backend) if isinstance(head, Task) else None

    def _head(self, algorithm: str) -> Function:
        if not isinstance(head := self.work.head, Task):
            return head.reference
        if self.work.is_product:
            return functools.partial(_product, head)
        alone = PassSubject.of(head, self.backend)
        costs = alone.candidates(None)
        return alone.function(min(costs, key=costs.__getitem__) if algorithm == APART else "xla")

    def _order(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Its axes as the user has them."""
        if self._pass and shape == self.work.image[0]:
            return self._pass.order(self._pass.task.result)
        return tuple(range(len(shape)))

    def _spec(self, spec: Spec) -> Spec:
        shape, dtype = spec
        return tuple(shape[axis] for axis in self._order(shape)), dtype

    def _channels_last(self, array: Array) -> Array:
        """Of a vector or an image."""
        is_image = array.ndim == len(self.work.image[0])
        return array.transpose(np.argsort(self._order(self.work.image[0]))) if is_image else array


def _product(task: Task, image: Array, w: Array) -> list[Array]:
    summed = (image.ndim - 1,), (int(task.pass_ is Pass.dgrad),)
    matrix = w.reshape(w.shape[-2:])
    return [lax.dot_general(image, matrix, (summed, ((), ())), task.problem.precision)]
