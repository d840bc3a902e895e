"""Decides what runs a task. Lowering and `explain` both ask `route`."""

import dataclasses
import enum
from typing import Any

import jax
import numpy as np

from jaxconv import _coverage, _devices, _native
from jaxconv._native import Backend
from jaxconv._task import Task
from jaxconv._tuning import agreement, first_compile, winners

# Without a measurement, a rerouted call leaves XLA only for a layer of this many groups or more,
# where XLA is far from the roofline, and only if we expect to be within this factor of it.
_CLEAR_WIN_GROUPS = 8
_CLEAR_WIN_ROOFLINES = 2.5


class Purpose(enum.Enum):
    compile = enum.auto()  # a program for this process: it may measure
    export = enum.auto()  # one that may run on another machine, where a winner could be slow
    inspect = enum.auto()  # nothing will run: no measuring, and no word to other processes


class Basis(enum.Enum):
    uncovered = enum.auto()  # our kernels cannot run it here
    asked = enum.auto()
    measured = enum.auto()
    agreed = enum.auto()  # with the other processes of a distributed job
    planned = enum.auto()  # by the cost model


@dataclasses.dataclass(frozen=True)
class Route:
    algorithm: str  # "xla", the name of a kernel, or "auto" for the planner's choice
    basis: Basis
    reason: str = ""  # for a planned route, why nothing was measured; empty on the CPU


def route(
    task: Task, platform: str, purpose: Purpose, devices: int = 1, device: Any = None
) -> Route:
    """`devices` counts those of the program, and `device` is the one to plan for, if that is known.

    Raises ValueError if the algorithm that the user insists on cannot run.
    """
    _coverage.check_algorithm([platform], task)
    backend, wanted = _native.for_platform(platform), task.problem.algorithm
    if (obstacle := _coverage.obstacle(platform, task)) or backend is None:
        if wanted != "xla" and purpose is not Purpose.inspect:
            _coverage.warn_if_unserved(platform, obstacle)
        return Route("xla", Basis.uncovered, f"{obstacle}, so it goes to lax")
    if wanted not in ("auto", "native"):
        return Route(wanted, Basis.asked, "it was asked for")
    if task.is_empty:
        return Route("auto", Basis.planned)
    if purpose is Purpose.export or task.is_symbolic:
        return _unmeasured(task, backend, device, "an exported program is not measured")

    task = winners.as_timed(task, backend, devices)
    if winners.note(task):  # for autotune, which does its own measuring
        purpose = Purpose.inspect
    if not backend.is_cuda or not jax.distributed.is_initialized():
        return _own_route(task, backend, device, purpose)

    question = f"{_devices.describe(backend, device)}/{task}/{wanted}/{task.problem.rerouted}"
    answer = agreement.look_up(question)
    if answer is None:
        own = _own_route(task, backend, device, purpose)
        if purpose is Purpose.inspect:
            return own
        answer = agreement.propose(question, own.algorithm)
        if answer == own.algorithm:
            return own
    return Route(answer, Basis.agreed, "the processes of this job agreed on it")


def _own_route(task: Task, backend: Backend, device: Any, purpose: Purpose) -> Route:
    winner = winners.stored(task, backend, device)
    if winner is None and backend.is_cuda:
        try:
            first_compile.check_possible(task, backend)
            if purpose is Purpose.inspect:
                return _unmeasured(
                    task, backend, device, "it will be timed beside XLA when it is first compiled"
                )
            winner = first_compile.measure(task, backend, device)
        except first_compile.CannotMeasureError as error:
            return _unmeasured(task, backend, device, f"it is not measured, since {error}")
    if winner is None:
        return Route("auto", Basis.planned)

    if winner.algorithm != "xla" or task.problem.algorithm == "auto":
        reason = f"autotune measured it to be the fastest, at {1e6 * winner.seconds:.0f} us"
        return Route(winner.algorithm, Basis.measured, reason)
    if winner.native is None:
        raise ValueError(
            f"algorithm='native' cannot run {task}: every kernel that was tried gave a wrong "
            "result here. Run `python -m jaxconv check`"
        )
    return Route(winner.native, Basis.measured, "autotune measured it to be the fastest of our own")


def _unmeasured(task: Task, backend: Backend, device: Any, why: str) -> Route:
    if not backend.is_cuda:
        return Route("auto", Basis.planned)
    if _is_clear_win(task, backend, device):
        return Route("auto", Basis.planned, f"{why}; a rerouted lax call runs it too")
    algorithm = "xla" if task.problem.rerouted else "auto"
    return Route(algorithm, Basis.planned, f"{why}; unmeasured, a rerouted lax call stays in XLA")


def _is_clear_win(task: Task, backend: Backend, device: Any) -> bool:
    if task.dtype == np.int8:  # XLA has no such convolution on a GPU
        return True
    if task.problem.groups < _CLEAR_WIN_GROUPS:
        return False
    roofline = backend.module.roofline_cycles(task.request, *_coverage.hardware(backend, device))
    return _coverage.planned(task, backend, device).cycles <= _CLEAR_WIN_ROOFLINES * roofline
