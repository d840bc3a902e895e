"""A trial of a generated kernel, against XLA's compilation of the same work."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._core import evaluation
from jaxconv._core.operation import Spec
from jaxconv._core.task import Task
from jaxconv._lowering import execution
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.generated.work import Work
from jaxconv._lowering.trials import far_ahead, samples
from jaxconv._lowering.trials.subjects import LOOSEST, Function, PassSubject, Subject
from jaxconv._runtime.backend import Backend

APART = "apart"  # our plain pass, and then XLA's loops


class Written(NamedTuple):
    """The work as the user's program has it."""

    operands: Sequence[Spec]
    results: Sequence[Spec]
    original: Function
    # It takes a function of the kernel's arrays, and then the user's arrays.
    around: Callable[..., Sequence[Array]]
    description: str

    @classmethod
    def as_its_program(cls, work: Work, backend: Backend) -> "Written":
        """For one device's share, since the user's equations have the sizes of all devices."""
        program = work.program
        kept = [i for i, end in enumerate(program.ends) if end != "store" or i in program.written]

        def around(function: Function, *arrays: Array) -> list[Array]:
            results = function(*arrays)
            return [results[i] for i in kept]

        original = functools.partial(around, functools.partial(_apart, work, backend, "xla"))
        return cls(work.operands, [program.results[i] for i in kept], original, around, "")


@dataclasses.dataclass(frozen=True, eq=False)
class FusedSubject(Subject):
    work: Work
    backend: Backend
    written: Written
    may_part: bool  # whether our plain pass could run in its place
    saves_an_image: bool  # which XLA's side would have to store, beside its results
    kernel: str = ""

    def __str__(self) -> str:
        work, head = self.work, self.work.head
        shapes = (f"{dtype}[{'x'.join(map(str, shape))}]" for shape, dtype in self.operands)
        geometry = head.attributes() if head and not isinstance(head, Task) else None
        facts = (
            work.program.code,
            work.program.results,
            geometry,
            self.written.description,
            self.saves_an_image,
        )
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
        start = str(head) if isinstance(head, Task) else work.name
        return " ".join(["fused", start, "+", str(work.program), *shapes, digest])

    @property
    def operands(self) -> list[Spec]:
        return list(self.written.operands)

    @property
    def results(self) -> list[Spec]:
        return list(self.written.results)

    @property
    def promised_error(self) -> float:
        """XLA may leave out a rounding between two steps."""
        types = [dtype for _, dtype in (*self.operands, *self.results)]
        floats = (float(jnp.finfo(each).eps) for each in types if jnp.issubdtype(each, np.floating))
        return max([LOOSEST, *floats])

    @property
    def extra_pass(self) -> tuple[int, Spec]:
        return -self.saves_an_image, (self.work.program.domain.shape, self.work.head_type)

    def is_far_ahead(self, device: Any) -> bool:
        head = self.work.head
        if not isinstance(head, Task) or not self.may_part:
            return False
        return far_ahead.holds(head, self.backend.hardware(device)[0])

    def able(self, device: Any) -> list[str]:
        listed = self.work.candidates(self.backend, device)
        return [APART, *(each.full_name for each in listed if not each.refusal)]

    def candidates(self, device: Any) -> dict[str, float]:
        return dict.fromkeys([self.kernel, *[APART] * self.may_part], 1)

    def function(self, algorithm: str) -> Function:
        if algorithm == "xla":
            return self.written.original
        if algorithm == APART:
            inner = functools.partial(_apart, self.work, self.backend, self._plain_kernel())
        else:
            inner = functools.partial(self.work.call, self.backend, algorithm)
        return functools.partial(self.written.around, inner)

    def precise(self, algorithm: str) -> Function:
        """With every rounding that the user wrote."""
        inner = functools.partial(_apart, self.work, self.backend, algorithm)
        return functools.partial(self.written.around, inner)

    def sample(self, index: int, device: Any) -> Array:
        """Sums of these are exact, so both sides meet a kink alike."""
        shape, dtype = self.operands[index]
        if dtype == np.bool_:
            return samples.random(index, shape, np.dtype(np.int8), device) > 0
        values = super().sample(index, device)
        return samples.coarse(values) if jnp.issubdtype(dtype, np.floating) else values

    def _plain_kernel(self) -> str:
        task = self.work.head
        assert isinstance(task, Task)
        return self.kernel if self.kernel in PassSubject(task, self.backend).able(None) else "auto"


def _apart(work: Work, backend: Backend, algorithm: str, *arrays: Array) -> list[Array]:
    """The head by that algorithm, and then the program in `jax.numpy`."""
    head, own, others = work.head, arrays[: work.first], arrays[work.first :]
    sums = None
    if isinstance(head, Task):
        sums = execution.function(head, Route(backend, algorithm, Basis.asked))(*own)
    elif head:
        (sums,) = head.reference(evaluation.pooled(work.program, others, own[0]), own[1])
    return evaluation.results(work.program, others, sums)
