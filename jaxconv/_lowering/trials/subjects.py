"""What a trial can be about: one pass of a convolution, or an operation."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv import _compat
from jaxconv._core.operation import Operation, Spec
from jaxconv._core.problem import Pass, accumulator
from jaxconv._core.task import Operand, Task
from jaxconv._lowering import coverage, custom_call, execution
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.generated import causal
from jaxconv._lowering.trials import far_ahead, samples
from jaxconv._runtime.backend import Backend

LOOSEST = 1e-3  # of the promised errors

Function = Callable[..., Sequence[Array]]


class Subject(abc.ABC):
    """Subclasses are frozen dataclasses. `str` gives the name that the file of winners has."""

    backend: Backend

    @property
    @abc.abstractmethod
    def operands(self) -> list[Spec]:
        """As the user's program has them."""

    @property
    @abc.abstractmethod
    def results(self) -> list[Spec]: ...

    @property
    @abc.abstractmethod
    def promised_error(self) -> float: ...

    @property
    def extra_pass(self) -> tuple[int, Spec]:
        """How many more passes a program makes over such an array, if one of our kernels wins."""
        return 0, self.results[0]

    def is_far_ahead(self, device: Any) -> bool:
        """Whether our kernels are known to win, so that XLA need not be timed."""
        return False

    @property
    def warm_operand(self) -> int:
        """The one that a model has just computed. It reads the others from main memory."""
        return 0

    @abc.abstractmethod
    def candidates(self, device: Any) -> dict[str, float]:
        """The kernels that may win, with their estimated costs."""

    def able(self, device: Any) -> list[str]:
        """The kernels that can run it."""
        return list(self.candidates(device))

    @abc.abstractmethod
    def function(self, algorithm: str) -> Function: ...

    def precise(self, algorithm: str) -> Function:
        """The same without TF32, and without rounding its results to 16 bits."""
        return self.function(algorithm)

    def sample(self, index: int, device: Any) -> Array:
        return samples.random(index, *self.operands[index], device)


@dataclasses.dataclass(frozen=True)
class PassSubject(Subject):
    task: Task
    backend: Backend

    @classmethod
    def of(cls, task: Task, backend: Backend, devices: int = 1) -> "PassSubject":
        """It has one batch axis, so that `vmap` and several batch axes share a winner.

        On a GPU it is one device's share of the batch, and it keeps its epilogue, which is free in
        our kernels and can double XLA's time.
        """
        batch, problem = math.prod(task.batch_axes), task.problem
        if not backend.is_cuda:
            task = (task if task.may_be_planar else task.not_planar()).with_plain_filter()
            return cls(task.with_leading_axes(task.replicas, (batch,)).plain(task.pass_), backend)
        if problem.channels_first or task.pass_ is Pass.wgrad:
            task = task.with_plain_filter()
        # The user's own factors might overflow a trial's result.
        alpha, beta = 1.0 + (task.epilogue.alpha != 1), float(task.epilogue.beta != 0)
        epilogue = dataclasses.replace(task.epilogue, alpha=alpha, beta=beta)
        share = task.with_leading_axes(task.replicas, (batch // task.shards(devices),))
        return cls(share.with_epilogue(epilogue), backend)

    def __str__(self) -> str:
        task = self.task
        options = {
            "channels_first": task.problem.channels_first and not task.may_be_planar,
            "transposed_filter": task.problem.transposed_filter,
            "widened": task.epilogue.is_widened,
            "rerouted": self.costs_a_pass,
        }
        return " ".join([str(task), *(word for word, holds in options.items() if holds)])

    @property
    def operands(self) -> list[Spec]:
        return list(map(self._spec, self.task.operands))

    @property
    def results(self) -> list[Spec]:
        return [self._spec(self.task.result)]

    @property
    def promised_error(self) -> float:
        if self.task.dtype == np.int8:
            return 0
        if self.task.dtype == np.float64:
            return 1e-13
        has_tf32 = self.backend.is_cuda and self.task.problem.precision != lax.Precision.HIGHEST
        return LOOSEST if has_tf32 else 1e-5

    @property
    def costs_a_pass(self) -> bool:
        """XLA can fuse what follows a pass into its own convolution, and not into ours."""
        task = self.task
        fuses = task.pass_ is Pass.fprop or (task.pass_ is Pass.dgrad and _compat.XLA_FUSES_DGRAD)
        return self.backend.is_cuda and task.problem.rerouted and fuses

    @property
    def extra_pass(self) -> tuple[int, Spec]:
        return self.costs_a_pass, self.results[0]

    def is_far_ahead(self, device: Any) -> bool:
        has_tuned_kernel = any(name != "direct" for name in self.candidates(device))
        return has_tuned_kernel and far_ahead.holds(self.task, self.backend.hardware(device)[0])

    @property
    def warm_operand(self) -> int:
        return int(self.task.pass_ is Pass.wgrad)

    def able(self, device: Any) -> list[str]:
        return [each.full_name for each in coverage.eligible(self.task, self.backend, device)]

    def candidates(self, device: Any) -> dict[str, float]:
        listed = coverage.eligible(self.task, self.backend, device)
        return {each.full_name: each.cycles for each in listed if each.may_win}

    def function(self, algorithm: str) -> Function:
        task = self.task
        run = execution.function(task, Route(self.backend, algorithm, Basis.asked))

        def in_the_users_layout(*arrays: Array) -> list[Array]:
            return [run(*self.channels_last(arrays)).transpose(self.order(task.result))]

        return in_the_users_layout

    def channels_last(self, operands: Sequence[Array]) -> list[Array]:
        orders = (np.argsort(self.order(each)).tolist() for each in self.task.operands)
        return list(map(jnp.transpose, operands, orders))

    def precise(self, algorithm: str) -> Function:
        task, wide = self.task, accumulator(self.task.dtype)
        task = dataclasses.replace(
            task,
            problem=dataclasses.replace(task.problem, precision=lax.Precision.HIGHEST),
            epilogue=dataclasses.replace(task.epilogue, dtype=wide, is_widened=False),
        )
        run = dataclasses.replace(self, task=task).function(algorithm)
        return lambda a, b, *addends: run(a, b, *(each.astype(wide) for each in addends))

    def order(self, operand: Operand) -> tuple[int, ...]:
        """Its axes as the user has them, so that our transposes are timed too."""
        problem, axes = self.task.problem, tuple(range(len(operand.shape)))
        if operand.has_batch and problem.channels_first:
            first = -problem.rank - 1
            return (*axes[:first], axes[-1], *axes[first:-1])
        if operand.name == "w" and problem.channels_first and self.backend.is_cuda:
            first = -problem.rank - 2
            return (*axes[:first], axes[-1], axes[-2], *axes[first:-2])
        if operand.name == "w" and problem.transposed_filter:
            return (*axes[:-2], axes[-1], axes[-2])
        return axes

    def _spec(self, operand: Operand) -> Spec:
        return tuple(operand.shape[axis] for axis in self.order(operand)), operand.dtype


@dataclasses.dataclass(frozen=True)
class OperationSubject(Subject):
    operation: Operation
    specs: tuple[Spec, ...]
    backend: Backend

    @classmethod
    def of(
        cls, operation: Operation, avals: Sequence[Any], backend: Backend, devices: int = 1
    ) -> "OperationSubject":
        """One device's share of the samples, along one axis."""
        first = avals[0].ndim - operation.rank - 1
        count = math.prod(avals[0].shape[:first])
        share = count // math.gcd(count, devices)
        specs = tuple(((share, *each.shape[first:]), each.dtype) for each in avals)
        return cls(operation, specs, backend)

    def __str__(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape, _ in self.specs)
        attributes = (f"{name}={value}" for name, value in self.operation.attributes().items())
        return " ".join([self.operation.target, self.specs[0][1].name, *shapes, *attributes])

    @property
    def operands(self) -> list[Spec]:
        return list(self.specs)

    @property
    def results(self) -> list[Spec]:
        found = jax.eval_shape(
            self.function("xla"), *(jax.ShapeDtypeStruct(*s) for s in self.specs)
        )
        return [(each.shape, each.dtype) for each in found]

    @property
    def promised_error(self) -> float:
        return 1e-5

    def candidates(self, device: Any) -> dict[str, float]:
        target, operands = self.operation.target, [jax.ShapeDtypeStruct(*s) for s in self.specs]
        is_generated = causal.code(self.backend, self.operation, operands) is not None
        return dict.fromkeys([*[f"generated_{target}"] * is_generated, target], 1)

    def function(self, algorithm: str) -> Function:
        operation = self.operation
        if algorithm == "xla":
            return lambda *arrays: operation.totals(operation.reference(*arrays))
        return lambda *arrays: operation.totals(
            custom_call.operation(self.backend, operation, algorithm, 1, *arrays)
        )

    def sample(self, index: int, device: Any) -> Array:
        """Short sums of these are exact, so both sides meet an activation's kink alike."""
        values = super().sample(index, device)
        return samples.runs(values) if values.dtype == np.int32 else samples.coarse(values)
