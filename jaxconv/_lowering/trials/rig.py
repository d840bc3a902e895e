"""The arrays and the programs of one trial."""

import concurrent.futures
import dataclasses
import functools
import itertools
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

_BEYOND_L2 = 128 << 20  # bytes, which no card's cache keeps from one call to the next
_LEAST_COLD, _MOST_COPIES = 1 << 20, 16


def bytes_needed(subject: Subject) -> int:
    """For the operands and three results, XLA's copies of them, cold ones and our workspace."""
    arrays = 3 * subject.operands + 4 * subject.results
    return _bytes(arrays) + 2 * _BEYOND_L2 + (64 << 20)


def _bytes(arrays: Sequence[Spec]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in arrays)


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

    def changes_the_layout(self, program: Any) -> bool:
        """Whether XLA has chosen to hold its first operand otherwise than our kernels do."""
        (image, *_), _ = program.input_formats
        shape, _ = self.subject.operands[0]
        order = [axis for axis in image.layout.major_to_minor if shape[axis] > 1]
        return order != sorted(order)

    def in_our_layout(self) -> Any:
        """XLA's program between two kernels of ours."""
        return self._lowered(self.subject.function("xla"), False).compile()

    def cold_copies(self, operands: Sequence[Array]) -> list[Sequence[Array]]:
        """Sets of operands that take turns, so that L2 keeps only the one that a model has warm."""
        warm = self.subject.warm_operand
        cold = _bytes([each for i, each in enumerate(self.subject.operands) if i != warm])
        if cold < _LEAST_COLD or not self.subject.backend.is_cuda:
            return [operands]
        count = min(math.ceil(_BEYOND_L2 / cold), _MOST_COPIES)
        copies = (
            [a if i == warm else a.copy() for i, a in enumerate(operands)] for _ in range(count - 1)
        )
        return [operands, *copies]

    def in_turns(self, program: Any, copies: Sequence[Sequence[Array]]) -> Call:
        """The warm operand is laid out once, for all the copies."""
        warm, first = self.subject.warm_operand, self.call(program, copies[0])
        shared = first.args[warm]
        others = (
            self.call(program, [*each[:warm], shared, *each[warm + 1 :]]) for each in copies[1:]
        )
        calls = itertools.cycle([first, *others])
        return (lambda: next(calls)()) if len(copies) > 1 else first

    def precise_results(self, algorithm: str, operands: Sequence[Array]) -> Sequence[Array]:
        program = self._lowered(self.subject.precise(algorithm), False).compile()
        return self.call(program, operands)()

    def call(self, program: Any, operands: Sequence[Array]) -> functools.partial[Any]:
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
