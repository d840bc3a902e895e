"""How the benchmark times JAX's programs."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._compat import cuda_profiler
from jaxconv._lowering.trials.trial import first_line
from jaxconv._runtime import backends, clock

_MAX_PROFILED_CALLS = 10  # the profiler holds every call's result in memory


class TimerChangedError(Exception):
    pass


class Timer:
    """On a GPU it adds up the kernels' own times, for as long as the CUDA profiler works."""

    def __init__(self) -> None:
        self._device = jax.devices()[0]
        self._backend = backends.for_device(self._device)
        self.on_device = backends.runs_cuda(self._device)
        self.turn_seconds = 0.002 if self.on_device else 0.03
        self.name = "profiler" if self.on_device else "host"
        with contextlib.suppress(TimerChangedError):  # most often it fails from the start
            self.seconds(jax.jit(jax.numpy.negative), [jax.numpy.ones(8)], 1)

    def seconds(self, program: Any, operands: Sequence[Array], count: int) -> list[float]:
        """Raises TimerChangedError, once, if the profiler fails."""
        if self.name == "host":
            return clock.host_seconds(lambda: program(*operands), count)
        if self.name == "queue":
            return [
                clock.seconds_per_call(
                    lambda: program(*operands), count, self._backend, self._device
                )
            ]
        try:
            return _profiled_seconds(program, operands, min(count, _MAX_PROFILED_CALLS))
        except Exception as error:
            program(*operands).block_until_ready()  # raises if it was the kernel that failed
            print(
                f"The CUDA profiler failed ({first_line(error)}). From here on, times are of "
                "batches of queued calls, which include the gaps between kernels.",
                file=sys.stderr,
            )
            self.name = "queue"
            raise TimerChangedError from error


def _profiled_seconds(program: Any, operands: Sequence[Array], count: int) -> list[float]:
    _, times = cuda_profiler().measure(program, iterations=count)(*operands)
    if times is None:
        raise RuntimeError("it saw no kernels")
    return [milliseconds / 1e3 for milliseconds in np.atleast_1d(times)]
