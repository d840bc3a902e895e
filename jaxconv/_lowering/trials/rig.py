"""The arrays and the programs of one trial."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxconv._core.problem import Shape, accumulator
from jaxconv._core.task import Operand, Task
from jaxconv._lowering import execution, xla
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.trials import samples
from jaxconv._runtime.backend import Backend

Program = Callable[..., Array]


def bytes_needed(task: Task) -> int:
    """For the operands and three results, XLA's copy of each, and our workspace."""
    arrays = 2 * task.operands + 4 * (task.result,)
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays) + (64 << 20)


def _on_planes(task: Task, function: Program, *arrays: Array) -> Array:
    result = function(*map(task.from_planar, task.operands, arrays))
    return task.to_planar(task.result, result)


@dataclasses.dataclass(frozen=True)
class Rig:
    task: Task
    backend: Backend
    device: Any

    def context(self) -> Any:
        """Each thread that works on the trial must enter it."""
        return jax.enable_x64(self.task.dtype == np.float64)

    def prepare(
        self, algorithms: Sequence[str]
    ) -> tuple[list[Array], dict[str, "concurrent.futures.Future[Program]"]]:
        """Compiling is most of a trial's time, so everything is compiled side by side."""
        specs = self.task.operands
        with concurrent.futures.ThreadPoolExecutor(len(algorithms) + len(specs) + 1) as pool:
            programs = {name: pool.submit(self._compiled, self.task, name) for name in algorithms}
            pool.submit(self._compile_comparison)
            return list(pool.map(self._random, range(len(specs)), specs)), programs

    def precise_result(self, algorithm: str, operands: Sequence[Array]) -> Array:
        """Without TF32, and not rounded to a 16-bit type."""
        task, wide = self.task, accumulator(self.task.dtype)
        precise = dataclasses.replace(
            task,
            problem=dataclasses.replace(task.problem, precision=lax.Precision.HIGHEST),
            epilogue=dataclasses.replace(task.epilogue, dtype=wide),
        )
        addends = [each.astype(wide) for each in operands[2:]]
        return self._compiled(precise, algorithm)(*operands[:2], *addends)

    @property
    def _is_planar(self) -> bool:
        """Then the arrays have the user's layout, so that the transposes are timed too."""
        return self.task.may_be_planar and not self.backend.is_cuda

    def _shape(self, spec: Operand) -> Shape:
        return self.task.planar_shape(spec) if self._is_planar else spec.shape

    def _random(self, seed: int, spec: Operand) -> Array:
        with self.context():
            return samples.random(seed, self._shape(spec), spec.dtype, self.device)

    def _abstract(self, spec: Operand) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            self._shape(spec), spec.dtype, sharding=jax.sharding.SingleDeviceSharding(self.device)
        )

    def _compiled(self, task: Task, algorithm: str) -> Program:
        function = execution.function(task, Route(self.backend, algorithm, Basis.asked))
        if self._is_planar:
            function = functools.partial(_on_planes, task, function)
        with self.context(), xla.rerouting(None):
            return jax.jit(function).lower(*map(self._abstract, task.operands)).compile()

    def _compile_comparison(self) -> None:
        with self.context():
            samples.compare.lower(*3 * [self._abstract(self.task.result)]).compile()
