"""The arrays and the programs of one trial."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._compat import any_layout
from jaxconv._core.operation import Spec
from jaxconv._lowering import xla
from jaxconv._lowering.trials import samples
from jaxconv._lowering.trials.subjects import Function, Subject

Call = Callable[[], Sequence[Array]]


def bytes_needed(subject: Subject) -> int:
    """For the operands and three results, XLA's copies of them, and our workspace."""
    arrays = 3 * subject.operands + 4 * subject.results
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in arrays) + (64 << 20)


@dataclasses.dataclass(frozen=True)
class Rig:
    subject: Subject
    device: Any

    def context(self) -> Any:
        """Each thread that works on the trial must enter it."""
        return jax.enable_x64(self.subject.operands[0][1] == np.float64)

    def prepare(
        self, algorithms: Sequence[str]
    ) -> tuple[list[Array], dict[str, "concurrent.futures.Future[Any]"]]:
        """Compiling is most of a trial's time, so everything is compiled side by side."""
        indices = range(len(self.subject.operands))
        with concurrent.futures.ThreadPoolExecutor(len(algorithms) + len(indices) + 1) as pool:
            programs = {name: pool.submit(self._program, name) for name in algorithms}
            pool.submit(self._compile_comparison)
            return list(pool.map(self._sample, indices)), programs

    def lowered(self, algorithm: str) -> Any:
        """In a model on a GPU, XLA lays the arrays out as cuDNN wants them, and so it may here."""
        is_free = algorithm == "xla" and self.subject.backend.is_cuda
        return self._lowered(self.subject.function(algorithm), is_free)

    def precise_results(self, algorithm: str, operands: Sequence[Array]) -> Sequence[Array]:
        program = self._lowered(self.subject.precise(algorithm), False).compile()
        return self.call(program, operands)()

    def call(self, program: Any, operands: Sequence[Array]) -> Call:
        """Any change of layout happens now, and is not timed."""
        wanted, _ = program.input_formats
        return functools.partial(program, *map(_laid_out, operands, wanted))

    def _program(self, algorithm: str) -> Any:
        return self.lowered(algorithm).compile()

    def _sample(self, index: int) -> Array:
        with self.context():
            return self.subject.sample(index, self.device)

    def _abstract(self, specs: Sequence[Spec], is_placed: bool = True) -> list[Any]:
        sharding = jax.sharding.make_single_device_sharding(self.device) if is_placed else None
        return [jax.ShapeDtypeStruct(*each, sharding=sharding) for each in specs]

    def _lowered(self, function: Function, chooses_layouts: bool) -> Any:
        place = jax.sharding.make_single_device_sharding(self.device)
        place = any_layout(place) if chooses_layouts else place
        with self.context(), xla.unrerouted():
            jitted = jax.jit(function, in_shardings=place, out_shardings=place, keep_unused=True)
            return jitted.lower(*self._abstract(self.subject.operands, False))

    def _compile_comparison(self) -> None:
        with self.context():
            for result in self._abstract(self.subject.results):
                samples.compare.lower(result, result, result).compile()


def _laid_out(array: Any, wanted: Any) -> Any:
    return array if array.format.layout == wanted.layout else jax.device_put(array, wanted)
