"""A task whose route is settled, as a function of its operands."""

import dataclasses
import functools
from collections.abc import Callable

from jax import Array

from jaxconv._core.epilogue import EPILOGUE_ACTIVATIONS
from jaxconv._core.primitives import run_then_activate
from jaxconv._core.problem import is_known
from jaxconv._core.task import Task
from jaxconv._lowering import (
    complex_parts,
    coverage,
    custom_call,
    padding_modes,
    rims,
    symbolic,
    xla,
)
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.fft import passes as fft


def function(task: Task, route: Route, devices: int = 1) -> Callable[..., Array]:
    run = _with_zeros(task, route, devices)
    reads_borders = task.problem.has_zeros or coverage.holds("reads_borders", task, route)
    if not reads_borders and route.is_ours_on_cpu and rims.serve(task):
        planned = dataclasses.replace(route, algorithm="auto", basis=Basis.planned)
        run = functools.partial(rims.run, run, _with_zeros(task, planned, devices))
    elif not reads_borders:
        run = functools.partial(padding_modes.run, run)
    if route.is_ours_on_cpu or task.epilogue.activation in (None, *EPILOGUE_ACTIVATIONS):
        return functools.partial(run, task)
    return lambda *operands: run_then_activate(run, task, *operands)[0]


def _with_zeros(task: Task, route: Route, devices: int) -> Callable[..., Array]:
    run: Callable[..., Array] = functools.partial(custom_call.run, route, devices)
    if route.is_cudnns:
        run = functools.partial(xla.in_the_operands_type, xla.run)
    elif route.algorithm in ("xla", "fft"):
        run = xla.run if route.algorithm == "xla" else fft.run
    elif task.dtype.kind == "c":
        run = functools.partial(complex_parts.run, run)
    lows = [low for low, _ in task.problem.pads]
    if not is_known(task.problem.input if route.algorithm == "xla" else lows):
        run = functools.partial(symbolic.padded_first, run)
    return run
