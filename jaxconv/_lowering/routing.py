"""Decides what runs a task or an operation. Lowering, `explain` and `autotune` all ask here."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxconv._core.operation import Operation
from jaxconv._core.problem import is_known
from jaxconv._core.task import FilterForm, Task
from jaxconv._lowering import coverage
from jaxconv._lowering.decision import Basis, Purpose, Route
from jaxconv._lowering.fft import gain
from jaxconv._lowering.trials import agreement, first_compile, winners
from jaxconv._lowering.trials.subjects import OperationSubject, PassSubject, Subject
from jaxconv._runtime import backends
from jaxconv._runtime.backend import Backend

# Without a measurement, a rerouted call leaves XLA only for a layer of this many groups or more,
# where XLA is far from the roofline, and only if we expect to be within this factor of it.
_CLEAR_WIN_GROUPS = 8
_CLEAR_WIN_ROOFLINES = 2.5


def route(
    task: Task, platform: str, purpose: Purpose, devices: int = 1, device: Any = None
) -> Route:
    """`devices` counts those of the program, and `device` is the one to plan for, if that is known.

    Raises RefusedError if the algorithm that the user insists on cannot run.
    """
    task = task.in_form(FilterForm.plain)
    backend, wanted = backends.for_platform(platform), coverage.wanted(platform, task)
    coverage.check_algorithm([platform], task, wanted)
    if wanted == "fft":
        return Route(None, "fft", Basis.asked, "it was asked for")
    if refusal := coverage.refusal(platform, task):
        if wanted != "xla" and purpose is not Purpose.inspect:
            refusal.warn()
        reason = f"{refusal.reason}, so it goes to lax"
        return Route(None, "xla", Basis.uncovered, reason, is_for_gpu=platform == "cuda")
    assert backend is not None
    if wanted == "fastest":
        plain = task.with_algorithm("auto")
        return _less_exact(task, backend, device) or route(
            plain, platform, purpose, devices, device
        )
    if wanted == coverage.PATCHES and purpose is Purpose.export:
        return Route(backend, "depthwise", Basis.asked, "an export holds no generated kernel")
    if wanted not in ("auto", "native"):
        remark = "" if wanted == task.algorithm else ", and this pass has no such variant"
        return Route(backend, wanted, Basis.asked, f"it was asked for{remark}")
    if task.is_empty:
        return Route(backend, "auto", Basis.planned)
    if purpose is Purpose.compile:
        gain.warn_if_large(task, backend)
    task = task.in_reals()
    if purpose is Purpose.export or task.is_symbolic:
        return _unmeasured(task, backend, device, "an exported program is not measured")

    subject = PassSubject.of(task, backend, devices)
    if winners.note(task := subject.task):  # for autotune, which does its own measuring
        purpose = Purpose.inspect
    unmeasured = functools.partial(_unmeasured, task, backend, device)
    return agreed(subject, device, purpose, unmeasured, wanted, task.problem.rerouted)


def route_operation(
    operation: Operation,
    avals: Sequence[Any],
    platform: str,
    purpose: Purpose,
    devices: int = 1,
    device: Any = None,
) -> Route:
    backend = coverage.with_kernel(platform, operation.target)
    if backend is None:
        return Route(None, "xla", Basis.uncovered, "it has no kernel for this device")
    planned = Route(backend, operation.target, Basis.planned, "it has one kernel")
    is_symbolic = not all(is_known(each.shape) for each in avals)
    if not backend.is_cuda or purpose is Purpose.export or is_symbolic or 0 in avals[0].shape:
        return planned

    def unmeasured(why: str) -> Route:
        return dataclasses.replace(planned, reason=f"{planned.reason}; {why}")

    subject = OperationSubject.of(operation, avals, backend, devices)
    return agreed(subject, device, purpose, unmeasured, "auto", False)


def agreed(
    subject: Subject,
    device: Any,
    purpose: Purpose,
    unmeasured: Callable[[str], Route],
    wanted: str,
    is_rerouted: bool,
) -> Route:
    """This process's own route, unless another process of its job has settled one."""
    backend = subject.backend
    own_route = functools.partial(_own_route, subject, device, purpose, unmeasured, wanted)
    if not backend.is_cuda or not jax.distributed.is_initialized():
        return own_route()

    question = f"{backend.describe(device)}/{subject}/{wanted}/{is_rerouted}"
    answer = agreement.look_up(question)
    if answer is None:
        own = own_route()
        if purpose is Purpose.inspect:
            return own
        answer = agreement.propose(question, own.algorithm)
        if answer == own.algorithm:
            return own
    return Route(backend, answer, Basis.agreed, "the processes of this job agreed on it")


def _less_exact(task: Task, backend: Backend, device: Any) -> Route | None:
    """What "fastest" may pick beyond "auto", if that is estimated to be faster."""
    if task.is_empty:
        return None
    if (times := gain.estimate(task, backend, device)) > 1:
        return Route(None, "fft", Basis.planned, f"it is estimated to be {times:.1f}x as fast")
    listed = [each for each in coverage.eligible(task, backend, device) if not each.awaits_trial]
    cheapest = min(listed, key=lambda each: each.cycles)
    if cheapest.algorithm == "winograd" and task.in_reals().dtype != np.float64:
        return Route(backend, "winograd", Basis.asked, "it is estimated to be the fastest")
    return None


def _own_route(
    subject: Subject, device: Any, purpose: Purpose, unmeasured: Callable[[str], Route], wanted: str
) -> Route:
    backend, winner = subject.backend, winners.stored(subject, device)
    if winner is None and backend.is_cuda:
        try:
            first_compile.check_possible(subject)
            if purpose is Purpose.inspect:
                return unmeasured("it will be timed beside XLA when it is first compiled")
            winner = first_compile.measure(subject, device)
        except first_compile.CannotMeasureError as error:
            return unmeasured(f"it is not measured, since {error}")
    if winner is None:
        return Route(backend, "auto", Basis.planned)

    fastest = "autotune measured it to be the fastest"
    if winner.algorithm != "xla" or wanted == "auto":
        reason = f"{fastest}, at {1e6 * winner.seconds:.0f} us"
        return Route(
            backend,
            winner.algorithm,
            Basis.measured,
            reason,
            winner=winner if wanted == "auto" else None,
        )
    if winner.native is None:
        raise coverage.RefusedError(
            f"algorithm='native' cannot run {subject}: every kernel that was tried gave a wrong "
            "result here. Run `python -m jaxconv check`"
        )
    return Route(backend, winner.native, Basis.measured, f"{fastest} of our own")


def _unmeasured(task: Task, backend: Backend, device: Any, why: str) -> Route:
    planned = Route(backend, "auto", Basis.planned)
    if not backend.is_cuda:
        return planned
    if _is_clear_win(task, backend, device):
        return dataclasses.replace(planned, reason=f"{why}; a rerouted lax call runs it too")
    algorithm = "xla" if task.problem.rerouted and task.algorithm == "auto" else "auto"
    reason = f"{why}; unmeasured, a rerouted lax call stays in XLA"
    return dataclasses.replace(planned, algorithm=algorithm, reason=reason)


def _is_clear_win(task: Task, backend: Backend, device: Any) -> bool:
    if task.dtype == np.int8:  # XLA has no such convolution on a GPU
        return True
    if task.problem.groups < _CLEAR_WIN_GROUPS:
        return False
    roofline = backend.module.roofline_cycles(task.request, *backend.hardware(device))
    return bool(coverage.planned(task, backend, device).cycles <= _CLEAR_WIN_ROOFLINES * roofline)
