"""One pass of one problem, with its shapes and types: what is planned, timed and routed."""

import dataclasses
import math

import numpy as np
from jax import lax

from jaxconv._native import Request
from jaxconv._problem import Epilogue, Pass, Problem, Shape


@dataclasses.dataclass(frozen=True)
class Task:
    pass_: Pass
    problem: Problem
    dtype: np.dtype
    epilogue: Epilogue
    x: Shape
    w: Shape
    y: Shape

    @classmethod
    def of(
        cls, pass_: Pass, problem: Problem, dtype: np.dtype, a: Shape, b: Shape,
        epilogue: Epilogue | None = None,
    ) -> "Task":  # fmt: skip
        """`a` and `b` are the shapes of the pass's two operands."""
        return cls(
            pass_, problem, dtype, epilogue or Epilogue.plain(dtype), **problem.shapes(pass_, a, b)
        )

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"x": self.x, "w": self.w, "y": self.y}

    @property
    def batch_axes(self) -> Shape:
        return self.x[self.problem.replica_axes : -self.problem.rank - 1]

    @property
    def is_symbolic(self) -> bool:
        return not all(isinstance(size, int) for size in self.x)

    @property
    def is_empty(self) -> bool:
        return any(isinstance(size, int) and size == 0 for size in (*self.x, *self.w, *self.y))

    def shards(self, devices: int) -> int:
        """The parts into which the batch is cut for a program's devices."""
        return (
            1
            if self.is_symbolic or 0 in self.batch_axes
            else math.gcd(devices, math.prod(self.batch_axes))
        )

    def with_batch(self, batch: int) -> "Task":
        first, last = self.problem.replica_axes, -self.problem.rank - 1
        x, y = ((*shape[:first], batch, *shape[last:]) for shape in (self.x, self.y))
        return dataclasses.replace(self, x=x, y=y)

    def with_algorithm(self, algorithm: str) -> "Task":
        return dataclasses.replace(
            self, problem=dataclasses.replace(self.problem, algorithm=algorithm)
        )

    def plain(self, pass_: Pass) -> "Task":
        """Any pass of the same convolution, without an epilogue."""
        return dataclasses.replace(self, pass_=pass_, epilogue=Epilogue.plain(self.dtype))

    @property
    def request(self) -> Request:
        """One replica, with one batch axis, as the handler sees it. A symbolic axis counts as 1."""
        problem = self.problem.with_zero_padding()
        batch = math.prod(size for size in self.batch_axes if isinstance(size, int))
        return Request(
            name=self.pass_.name,
            dtype=self.dtype.name,
            x=(batch, *problem.input, self.x[-1]),
            w=self.w[problem.replica_axes :],
            y=(batch, *problem.output, self.y[-1]),
            stride=problem.stride,
            dilation=problem.dilation,
            pad=tuple(low for low, _ in problem.pads),
            groups=problem.groups,
            flip=problem.flip,
            highest_precision=problem.precision == lax.Precision.HIGHEST,
        )

    def __str__(self) -> str:
        """Stored files hold this text, so it must not change."""
        problem, epilogue = self.problem, self.epilogue
        extents = self.shapes | {"stride": problem.stride, "dilation": problem.dilation}
        words = [self.pass_.name, self.dtype.name]
        words += [f"{name}={'x'.join(map(str, values))}" for name, values in extents.items()]
        words += ["pads=" + ",".join(f"{low}:{high}" for low, high in problem.pads)]
        words += [f"groups={problem.groups}", problem.padding_mode]
        options = {
            "flip": problem.flip,
            "highest": problem.precision == lax.Precision.HIGHEST,
            "alpha": epilogue.alpha != 1,
            "beta": epilogue.beta,
            "bias": epilogue.has_bias,
            str(epilogue.activation): epilogue.activation,
            f"to={epilogue.dtype.name}": epilogue.dtype != Epilogue.plain(self.dtype).dtype,
        }
        return " ".join([*words, *(word for word, holds in options.items() if holds)])
