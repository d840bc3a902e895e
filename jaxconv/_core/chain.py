"""Layers that run band by band, as one call. cpp/core/chain.h says how."""

import dataclasses
from typing import Any, NamedTuple

from jaxconv._compat import Primitive, ShapedArray
from jaxconv._core.pooling import MaxPool
from jaxconv._core.problem import Shape, window
from jaxconv._core.program import Program
from jaxconv._core.task import Task


class Rows(NamedTuple):
    """The windows along the first spatial axis."""

    input: int
    output: int
    extent: int
    stride: int
    pad: int

    @property
    def can_be_cut(self) -> bool:
        """Whether every window holds a row."""
        last = (self.output - 1) * self.stride - self.pad
        return 0 <= self.pad < self.extent and last < self.input

    def read_by(self, outputs: int) -> int:
        return min(self.input, (outputs - 1) * self.stride + self.extent)


@dataclasses.dataclass(frozen=True)
class Stage:
    work: Task | MaxPool
    tail: Program | None
    x: Shape
    y: Shape
    operands: int  # after x
    source: Any = dataclasses.field(compare=False)  # of its equation, which names it

    @property
    def rank(self) -> int:
        return self.work.rank if isinstance(self.work, MaxPool) else self.work.problem.rank

    @property
    def rows(self) -> Rows:
        work, axis = self.work, -self.rank - 1
        geometry, taps = (
            (work, work.window)
            if isinstance(work, MaxPool)
            else (work.problem, work.problem.kernel)
        )
        extent = window(taps[0], geometry.dilation[0])
        return Rows(self.x[axis], self.y[axis], extent, geometry.stride[0], geometry.pads[0][0])

    @property
    def flops(self) -> int:
        return self.work.flops if isinstance(self.work, Task) else 0


class Band(NamedTuple):
    samples: int
    rows: int  # of the last stage's result


@dataclasses.dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...]
    band: Band
    results: tuple[ShapedArray, ...]  # the last stage's


# It takes x, and then the other operands of each stage. Only the rewrite makes it.
CHAIN = Primitive("jaxconv_chain")
CHAIN.multiple_results = True
CHAIN.def_abstract_eval(lambda *_, chain: chain.results)
