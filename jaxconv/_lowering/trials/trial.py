"""Runs the candidates of one task on random data: checks each, and then times the sound ones."""

import dataclasses
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import Array, lax

from jaxconv._core.task import Task
from jaxconv._lowering.trials import samples
from jaxconv._lowering.trials.rig import Rig
from jaxconv._runtime import clock, store
from jaxconv._runtime.backend import Backend

_LOOSEST = 1e-3
_MAX_CALLS_PER_TURN = 50
_HOPELESS = 3  # a candidate this many times slower than the best gets no more turns
_PLANNED_MARGIN = 0.98  # a smaller gain over the planner's choice is likely to be noise
_XLA_MARGIN = 0.99  # and XLA must win by this much

Call = Callable[[], Array]


@dataclasses.dataclass(frozen=True)
class Outcome:
    seconds: dict[str, float]
    dropped: dict[str, str]  # and why

    def winner(self, planned: str) -> store.Winner:
        seconds = self.seconds
        own = min(
            (name for name in seconds if name != "xla"),
            key=lambda name: seconds[name] * (_PLANNED_MARGIN if name == planned else 1),
            default=None,
        )
        if own and seconds.get("xla", math.inf) >= _XLA_MARGIN * seconds[own]:
            return store.Winner(own, float(f"{seconds[own]:.3g}"))
        return store.Winner("xla", float(f"{seconds['xla']:.3g}"), own)

    def warn_of_dropped(self, task: Task) -> None:
        for name, reason in self.dropped.items():
            if name != "xla":
                warnings.warn(f"jaxconv dropped {name} for {task}, because {reason}", stacklevel=4)


def run(
    task: Task,
    backend: Backend,
    device: Any,
    algorithms: Sequence[str],
    judge: Literal["direct", "xla"],
) -> Outcome:
    """With XLA as the judge, its ordinary result serves, and a precise one settles disputes."""
    rig = Rig(task, backend, device)
    operands, programs = rig.prepare(algorithms)
    precise = functools.cache(functools.partial(rig.precise_result, judge, operands))
    bound = _promised_error(task, backend.is_cuda)
    if judge == "xla":  # which makes no such promise itself
        bound = min(10 * bound, _LOOSEST)

    calls: dict[str, Call] = {}
    dropped: dict[str, str] = {}
    with rig.context():
        quick = programs["xla"].result()(*operands) if judge == "xla" else precise()
        for name, program in programs.items():
            try:
                call = functools.partial(program.result(), *operands)
                fault = (
                    None if name == judge == "xla" else _fault(call, quick, precise, bound, judge)
                )
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" in str(error) and judge == "xla":
                    raise  # which says nothing about the kernel
                fault = f"it failed: {first_line(error)}"
            if fault:
                dropped[name] = fault
            else:
                calls[name] = call
        del quick, precise
        return Outcome(_take_turns(calls, backend, device), dropped)


def first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def _fault(call: Call, quick: Array, precise: Call, bound: float, judge: str) -> str | None:
    result, again = call(), call()
    distance, repeats = jax.device_get(samples.compare(result, again, quick))
    if not distance <= bound:
        distance, _ = jax.device_get(samples.compare(result, again, precise()))
    if not distance <= bound:
        reference = "XLA's result" if judge == "xla" else "the direct kernel"
        return f"it is {distance:.1e} from {reference}, above {bound:.0e}"
    return None if repeats else "two calls gave different bits"


def _promised_error(task: Task, on_cuda: bool) -> float:
    if task.dtype == np.int8:
        return 0
    if task.dtype == np.float64:
        return 1e-13
    return _LOOSEST if on_cuda and task.problem.precision != lax.Precision.HIGHEST else 1e-5


def _take_turns(calls: dict[str, Call], backend: Backend, device: Any) -> dict[str, float]:
    """Calls go in batches, since waiting for each one would hide a short kernel."""
    turns, turn_seconds = (3, 0.001) if backend.is_cuda else (7, 0.005)
    seconds = {
        name: [clock.seconds_per_call(call, 1, backend, device)] for name, call in calls.items()
    }
    for turn in range(turns):
        best = min(map(min, seconds.values()), default=0)
        for name, times in seconds.items():
            # A short first call may have been unlucky, so it gets another.
            if min(times) > _HOPELESS * best and (turn > 0 or min(times) > 10 * turn_seconds):
                continue
            count = int(np.clip(turn_seconds / min(times), 1, _MAX_CALLS_PER_TURN))
            times.append(clock.seconds_per_call(calls[name], count, backend, device))
    return {name: statistics.median_low(times[1:] or times) for name, times in seconds.items()}
