"""The arrays and the programs of one trial."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxconv._core.problem import accumulator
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

    def _random(self, seed: int, spec: Operand) -> Array:
        with self.context():
            return samples.random(seed, spec.shape, spec.dtype, self.device)

    def _abstract(self, spec: Operand) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            spec.shape, spec.dtype, sharding=jax.sharding.SingleDeviceSharding(self.device)
        )

    def _compiled(self, task: Task, algorithm: str) -> Program:
        function = jax.jit(execution.function(task, Route(self.backend, algorithm, Basis.asked)))
        with self.context(), xla.rerouting(None):
            return function.lower(*map(self._abstract, task.operands)).compile()

    def _compile_comparison(self) -> None:
        with self.context():
            samples.compare.lower(*3 * [self._abstract(self.task.result)]).compile()
