"""The arrays and the programs of one trial."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxconv import _execution
from jaxconv._native import Backend
from jaxconv._problem import Shape, accumulator
from jaxconv._task import Task
from jaxconv._tuning import samples

Program = Callable[..., Array]
Spec = tuple[Shape, np.dtype]


def _result_spec(task: Task) -> Spec:
    return task.shapes[task.pass_.result], task.epilogue.dtype


def _operand_specs(task: Task) -> list[Spec]:
    result, _ = _result_spec(task)
    specs = [(task.shapes[name], task.dtype) for name in task.pass_.operands]
    if task.epilogue.has_bias:
        specs.append(((*result[: task.problem.replica_axes], result[-1]), accumulator(task.dtype)))
    return specs + [_result_spec(task)] * bool(task.epilogue.beta)


def bytes_needed(task: Task) -> int:
    """For the operands and three results, XLA's copy of each, and our workspace."""
    specs = 2 * _operand_specs(task) + 4 * [_result_spec(task)]
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs) + (64 << 20)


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
        specs = _operand_specs(self.task)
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

    def _random(self, seed: int, spec: Spec) -> Array:
        with self.context():
            return samples.random(seed, *spec, self.device)

    def _abstract(self, spec: Spec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(*spec, sharding=jax.sharding.SingleDeviceSharding(self.device))

    def _compiled(self, task: Task, algorithm: str) -> Program:
        function = jax.jit(_execution.function(task, self.backend, algorithm))
        with self.context():
            return function.lower(*map(self._abstract, _operand_specs(task))).compile()

    def _compile_comparison(self) -> None:
        with self.context():
            samples.compare.lower(*3 * [self._abstract(_result_spec(self.task))]).compile()
