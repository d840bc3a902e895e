"""One pass of one problem, with its shapes and types.

It is built once from the user's arguments. A primitive carries it, each transformation derives its
own from it, and it is what is planned, timed, routed and encoded.
"""

import dataclasses
import enum
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.epilogue import Epilogue
from jaxconv._core.problem import Pass, Problem, Shape, accumulator, is_known, known, window
from jaxconv._core.sharding import Axes, Factor, numbered
from jaxconv._runtime import backends

_TYPICAL_SIZE = 64  # of a symbolic spatial axis
# No instruction set has more lanes, so an export that keeps its channels first runs on any CPU.
_MOST_LANES = 16


class FilterForm(enum.Enum):
    """How the CPU's kernel gets w. Only the rewrite chooses another than the plain one."""

    plain = "plain"
    taps_last = "taps_last"  # as [outputs, inputs, *kernel]
    prepared = "is_prepared"  # also packed or transformed, in an operand after the addends


class Operand(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    has_batch: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Task:
    pass_: Pass
    problem: Problem
    dtype: np.dtype
    epilogue: Epilogue
    x: Shape
    w: Shape
    y: Shape
    form: FilterForm = FilterForm.plain

    @classmethod
    def of(cls, pass_: Pass, problem: Problem, dtype: np.dtype, a: Shape, b: Shape) -> "Task":
        """Without an epilogue. `a` and `b` are the shapes of the pass's two operands."""
        batch = a[: len(a) - problem.rank - 1]
        inputs = b[-2] * problem.groups if pass_ is Pass.dgrad else a[-1]
        x, y = (*batch, *problem.input, inputs), (*batch, *problem.output, b[-1])
        w = (*problem.kernel, inputs // problem.groups, b[-1])
        return cls(pass_, problem, dtype, Epilogue.plain(dtype), x, w, y)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"x": self.x, "w": self.w, "y": self.y}

    @property
    def result(self) -> Operand:
        name = self.pass_.result
        return Operand(name, self.shapes[name], self.epilogue.dtype, name != "w")

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        """In the order in which the primitive and the custom call take them."""
        channels = (*self.replicas, self.result.shape[-1])
        return (
            *(Operand(n, self.shapes[n], self.dtype, n != "w") for n in self.pass_.operands),
            *(
                Operand(each.name, channels, accumulator(self.dtype), False)
                if each.per_channel
                else self.result._replace(name=each.name)
                for each in self.epilogue.addends
            ),
        )

    @functools.cached_property
    def layouts(self) -> tuple[Axes, ...]:
        """Of the operands, and then of the result."""
        problem, replicas = self.problem, numbered("replica", self.replicas)
        inputs = (Factor("input", self.w[-2]),)
        outputs = (Factor("output", self.w[-1] // problem.groups),)
        groups = (Factor("group", problem.groups),) * (problem.groups > 1)
        leading = (*replicas, *numbered("batch", self.batch_axes))
        arrays = {
            "x": (*leading, *numbered("pixel", problem.input), groups + inputs),
            "w": (*replicas, *[()] * problem.rank, inputs, groups + outputs),
            "y": (*leading, *numbered("pixel", problem.output), groups + outputs),
        }
        result = arrays[self.pass_.result]
        addends = (
            (*replicas, result[-1]) if a.per_channel else result for a in self.epilogue.addends
        )
        return (*(arrays[name] for name in self.pass_.operands), *addends, result)

    @property
    def algorithm(self) -> str:
        return str(getattr(self.problem.algorithms, self.pass_.name))

    @property
    def replicas(self) -> Shape:
        return self.x[: self.problem.replica_axes]

    @property
    def batch_axes(self) -> Shape:
        return self.x[self.problem.replica_axes : -self.problem.rank - 1]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y[:-1]) * math.prod(self.w[len(self.replicas) :])

    @property
    def is_symbolic(self) -> bool:
        return not is_known((*self.x, *self.y))

    @property
    def is_empty(self) -> bool:
        return 0 in known((*self.x, *self.w, *self.y))

    @property
    def may_be_planar(self) -> bool:
        """Whether the CPU can run all three passes in the user's layout, with channels first."""
        problem = self.problem
        if not problem.channels_first or self.is_symbolic or self.is_empty:
            return False
        if self.dtype.kind == "c" or not 1 <= problem.rank <= 3:
            return False
        stride, channels = problem.stride[-1], (self.w[-2], self.w[-1] // problem.groups)
        row = min(problem.output[-1], problem.input[-1] // stride)
        return bool(max(stride, *channels) <= _MOST_LANES <= row)

    def not_planar(self) -> "Task":
        problem = dataclasses.replace(self.problem, channels_first=False)
        return dataclasses.replace(self, problem=problem)

    @property
    def may_transpose_filter(self) -> bool:
        """Whether to take w as [*kernel, outputs, inputs], which XLA makes far sooner from the
        user's.
        """
        problem = self.problem
        is_dense = problem.groups == 1 and min(self.w[-2:]) > 1 and not self.is_symbolic
        return problem.transposed_filter and is_dense and self.pass_ is not Pass.wgrad

    def with_plain_filter(self) -> "Task":
        problem = dataclasses.replace(self.problem, transposed_filter=False)
        return dataclasses.replace(self, problem=problem)

    def in_form(self, form: FilterForm) -> "Task":
        task = self.with_plain_filter() if form is FilterForm.prepared else self
        return self if form is self.form else dataclasses.replace(task, form=form)

    def planar_shape(self, operand: Operand) -> Shape:
        shape, first = operand.shape, -self.problem.rank - 1
        return (*shape[:first], shape[-1], *shape[first:-1]) if operand.has_batch else shape

    def to_planar(self, operand: Operand, array: Array) -> Array:
        return jnp.moveaxis(array, -1, -self.problem.rank - 1) if operand.has_batch else array

    def from_planar(self, operand: Operand, array: Array) -> Array:
        return jnp.moveaxis(array, -self.problem.rank - 1, -1) if operand.has_batch else array

    def shards(self, devices: int) -> int:
        """The parts into which the batch is cut for a program's devices."""
        if self.is_symbolic or 0 in self.batch_axes:
            return 1
        return math.gcd(devices, math.prod(self.batch_axes))

    def plain(self, pass_: Pass) -> "Task":
        """Any pass of the same convolution, without an epilogue."""
        return dataclasses.replace(self, pass_=pass_, epilogue=Epilogue.plain(self.dtype))

    def with_epilogue(self, epilogue: Epilogue) -> "Task":
        return dataclasses.replace(self, epilogue=epilogue)

    def unrounded(self, alpha: float = 1.0) -> "Task":
        """The sums alone, in the accumulator's type."""
        return self._widened(Epilogue(self.epilogue.dtype, alpha))

    def before_activation(self) -> "Task":
        """Its addends must then have the accumulator's type."""
        return self._widened(dataclasses.replace(self.epilogue, activation=None))

    def _widened(self, epilogue: Epilogue) -> "Task":
        wide = accumulator(self.dtype)
        is_widened = self.epilogue.is_widened or epilogue.dtype != wide
        return self.with_epilogue(dataclasses.replace(epilogue, dtype=wide, is_widened=is_widened))

    def with_leading_axes(self, replicas: Shape, batch: Shape) -> "Task":
        rank = self.problem.rank
        return dataclasses.replace(
            self,
            problem=dataclasses.replace(self.problem, replica_axes=len(replicas)),
            x=(*replicas, *batch, *self.x[-rank - 1 :]),
            w=(*replicas, *self.w[-rank - 2 :]),
            y=(*replicas, *batch, *self.y[-rank - 1 :]),
        )

    def in_reals(self) -> "Task":
        """What the kernels run for complex numbers: the sums, with twice the channels."""
        if self.dtype.kind != "c":
            return self
        dtype = np.finfo(self.dtype).dtype
        x, y = ((*shape[:-1], 2 * shape[-1]) for shape in (self.x, self.y))
        w = (*self.w[:-2], 2 * self.w[-2], 2 * self.w[-1])
        problem = self.not_planar().with_plain_filter().problem  # the parts lie side by side
        return Task(self.pass_, problem, dtype, Epilogue(dtype), x, w, y)

    def with_algorithm(self, name: str) -> "Task":
        algorithms = self.problem.algorithms._replace(**{self.pass_.name: name})
        return dataclasses.replace(
            self, problem=dataclasses.replace(self.problem, algorithms=algorithms)
        )

    def with_zero_padding(self) -> "Task":
        problem = self.problem.with_zero_padding()
        x = (*self.replicas, *self.batch_axes, *problem.input, self.x[-1])
        return dataclasses.replace(self, problem=problem, x=x)

    @functools.cached_property
    def geometry(self) -> dict[str, Any]:
        """The attributes that `with_whole_geometry` reads, in cpp/ffi/table.h."""
        problem, borders = self.problem, backends.CPU.module.borders
        return {
            "stride": problem.stride,
            "dilation": problem.dilation,
            "pad": tuple(low for low, _ in problem.pads),
            "extension": sum(problem.extension, ()),
            "borders": () if problem.has_zeros else tuple(map(borders.index, problem.modes)),
            "groups": problem.groups,
            "flip": problem.flip,
            "highest_precision": problem.precision == lax.Precision.HIGHEST,
        }

    @functools.cached_property
    def request(self) -> dict[str, Any]:
        """For a planner: one replica, with one batch axis. A symbolic batch counts as 1."""
        return self.with_zero_padding().request_with_borders

    @functools.cached_property
    def request_with_borders(self) -> dict[str, Any]:
        task = self.in_reals().with_leading_axes((), (math.prod(known(self.batch_axes)),))
        task = task._of_typical_size() if task.is_symbolic else task
        kind = {"pass": self.pass_.name, "dtype": task.dtype.name, self.form.value: True}
        return kind | task.shapes | task.geometry

    def _of_typical_size(self) -> "Task":
        """It only sets the workspace and says what can run. The handler plans for the real size."""
        problem = self.problem
        outputs = [size if isinstance(size, int) else _TYPICAL_SIZE for size in problem.output]
        windows = map(window, problem.kernel, problem.dilation)
        inputs = tuple(map(sum, zip(map(window, outputs, problem.stride), windows, strict=True)))
        problem = dataclasses.replace(
            problem, input=inputs, output=tuple(outputs), pads=((0, 0),) * problem.rank
        )
        x, y = (self.x[0], *inputs, self.x[-1]), (self.y[0], *outputs, self.y[-1])
        return dataclasses.replace(self, problem=problem, x=x, y=y)

    def __str__(self) -> str:
        """Stored files hold this text, so it may only gain words for what is new."""
        problem, epilogue = self.problem, self.epilogue
        extents = self.shapes | {"stride": problem.stride, "dilation": problem.dilation}
        words = [self.pass_.name, self.dtype.name]
        words += [f"{name}={'x'.join(map(str, values))}" for name, values in extents.items()]
        words += ["pads=" + ",".join(f"{low}:{high}" for low, high in problem.pads)]
        words += [f"groups={problem.groups}", problem.padding_mode]
        options = {
            "flip": problem.flip,
            "channels_first": self.may_be_planar,
            "highest": problem.precision == lax.Precision.HIGHEST,
            "alpha": epilogue.alpha != 1,
            **{each.factor or each.name: True for each in epilogue.addends},
            str(epilogue.activation): epilogue.activation,
            f"to={epilogue.dtype.name}": epilogue.dtype != Epilogue.plain(self.dtype).dtype,
        }
        return " ".join([*words, *(word for word, holds in options.items() if holds)])
