"""On a GPU, a pass is checked against XLA and timed beside it when it is first compiled."""

import concurrent.futures
import math
import os
import threading
from typing import Any

import jax

from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._lowering.trials import rig, trial, winners
from jaxconv._runtime import store
from jaxconv._runtime.backend import Backend

SWITCH = "JAXCONV_AUTOTUNE"
_MAX_CANDIDATES = 5
_MAX_ESTIMATE = 2.5  # times the best one's

_failures: dict[str, str] = {}  # by task, so that each fails only once
_alone_on_the_card = threading.Lock()


class CannotMeasureError(Exception):
    """Its message is the cause."""


def check_possible(task: Task, backend: Backend) -> None:
    setting = os.environ.get(SWITCH, "").lower() or ("on" if backend.measures_unasked else "off")
    if setting not in ("on", "off"):
        raise ValueError(f"{SWITCH} must be on or off, got {os.environ[SWITCH]!r}")
    if setting == "off":
        raise CannotMeasureError(f"{SWITCH} is off")
    if backend.first_device() is None:
        raise CannotMeasureError("this machine has no GPU")
    if cause := _failures.get(str(task)):
        raise CannotMeasureError(cause)


def measure(task: Task, backend: Backend, device: Any) -> store.Winner:
    device = device or backend.first_device()
    candidates = [each for each in coverage.eligible(task, backend, device) if each.automatic]
    candidates.sort(key=lambda each: each.cycles)
    limit = _MAX_ESTIMATE * candidates[0].cycles
    names = [each.full_name for each in candidates[:_MAX_CANDIDATES] if each.cycles <= limit]
    try:
        # A thread of its own is outside the caller's traces, meshes and other contexts.
        with _alone_on_the_card, concurrent.futures.ThreadPoolExecutor(1) as thread:
            _check_memory(task, device)
            outcome = thread.submit(
                trial.run, task, backend, device, [*names, "xla"], "xla"
            ).result()
    except CannotMeasureError as error:
        _failures[str(task)] = str(error)
        raise
    except Exception as error:  # whatever went wrong, the user's program must still compile
        _failures[str(task)] = f"its trial failed: {trial.first_line(error)}"
        raise CannotMeasureError(_failures[str(task)]) from error
    winner = outcome.winner(names[0])
    store.remember(winners.key(task, backend, device), winner)
    outcome.warn_of_dropped(task)
    return winner


def _check_memory(task: Task, device: jax.Device) -> None:
    """XLA's allocator would wait for ten seconds, and log at length, before it gave up."""
    statistics = device.memory_stats() or {}
    free = statistics.get("bytes_limit", math.inf) - statistics.get("bytes_in_use", 0)
    if free < rig.bytes_needed(task):
        raise CannotMeasureError("the device has too little free memory")
