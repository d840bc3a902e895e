"""A task whose route is settled, as a function of its operands."""

import functools
from collections.abc import Callable

from jax import Array

from jaxconv import _custom_call, _padding_modes, _xla
from jaxconv._native import Backend
from jaxconv._task import Task


def function(
    task: Task, backend: Backend | None, algorithm: str, devices: int = 1
) -> Callable[..., Array]:
    """`algorithm` is "xla", or a name that the back end's handler takes."""
    run: Callable[..., Array] = _xla.run
    if backend and algorithm != "xla":
        run = functools.partial(_custom_call.run, backend, devices)
    if task.problem.padding_mode != "zeros":
        run = functools.partial(_padding_modes.run, run)
    return functools.partial(run, task.pass_, task.with_algorithm(algorithm).problem, task.epilogue)
