"""On a GPU, a kernel is checked against XLA and timed beside it when it is first compiled."""

import concurrent.futures
import json
import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import jax

from jaxconv._lowering.trials import rig, trial, winners
from jaxconv._lowering.trials.subjects import Subject
from jaxconv._runtime import store

SWITCH = "JAXCONV_AUTOTUNE"
BOXED = "+tma"  # ends the name of a wgmma tile whose results the copy engine stores
LOG = "JAXCONV_TRIAL_LOG"
_MAX_CANDIDATES = 5
_MAX_ESTIMATE = 2.5  # times the best one's
_QUIET_SECONDS = 5.0

_failures: dict[str, str] = {}  # by subject, so that each fails only once
_alone_on_the_card = threading.Lock()


class _Progress:
    """Says why compiling is slow, whenever trials have taken another few seconds."""

    def __init__(self) -> None:
        self._trials, self._seconds, self._shown = 0, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self._trials, self._seconds = self._trials + 1, self._seconds + seconds
        if self._seconds - self._shown >= max(_QUIET_SECONDS, self._shown / 2):
            self._shown = self._seconds
            print(
                f"jaxconv: timed {self._trials} operations beside XLA in {self._seconds:.0f} s so "
                "far. The winners are stored, so this happens only once.",
                file=sys.stderr,
            )


_progress = _Progress()


class CannotMeasureError(Exception):
    """Its message is the cause."""


def check_possible(subject: Subject) -> None:
    backend = subject.backend
    setting = os.environ.get(SWITCH, "").lower() or ("on" if backend.measures_unasked else "off")
    if setting not in ("on", "off"):
        raise ValueError(f"{SWITCH} must be on or off, got {os.environ[SWITCH]!r}")
    if setting == "off":
        raise CannotMeasureError(f"{SWITCH} is off")
    if backend.first_device() is None:
        raise CannotMeasureError("this machine has no GPU")
    if cause := _failures.get(str(subject)):
        raise CannotMeasureError(cause)


def shortlist(costs: dict[str, float]) -> list[str]:
    """A tile's two ways to store its result count as one candidate."""
    ranked = sorted(costs, key=costs.__getitem__)
    tiles = list(dict.fromkeys(name.removesuffix(BOXED) for name in ranked))[:_MAX_CANDIDATES]
    cheap = (name for name in ranked if costs[name] <= _MAX_ESTIMATE * costs[ranked[0]])
    return [name for name in cheap if name.removesuffix(BOXED) in tiles]


def measure(subject: Subject, device: Any) -> store.Winner:
    device = device or subject.backend.first_device()
    names = shortlist(subject.candidates(device))
    try:
        # A thread of its own is outside the caller's traces, meshes and other contexts.
        with _alone_on_the_card, concurrent.futures.ThreadPoolExecutor(1) as thread:
            _check_memory(subject, device)
            start = time.perf_counter()
            outcome = thread.submit(_run, subject, device, names).result()
            _progress.add(seconds := time.perf_counter() - start)
    except CannotMeasureError as error:
        _failures[str(subject)] = str(error)
        _log(subject, skipped=str(error))
        raise
    except Exception as error:  # whatever went wrong, the user's program must still compile
        _failures[str(subject)] = f"its trial failed: {trial.first_line(error)}"
        _log(subject, failure=trial.first_line(error))
        raise CannotMeasureError(_failures[str(subject)]) from error
    winner = outcome.winner(names[0])
    store.remember(winners.key(subject, device), winner)
    times = {name: round(1e6 * each, 1) for name, each in outcome.seconds.items()}
    _log(
        subject,
        winner=winner.algorithm,
        microseconds=times,
        dropped=outcome.dropped,
        seconds=round(seconds, 2),
    )
    outcome.warn_of_dropped(subject)
    return winner


def _run(subject: Subject, device: Any, names: list[str]) -> trial.Outcome:
    if subject.is_far_ahead(device):
        outcome = trial.run(subject, device, names, "direct")
        if outcome.turns:
            return outcome
    return trial.run(subject, device, [*names, "xla"], "xla")


def _log(subject: Subject, **facts: Any) -> None:
    """Each line is written at once, so that a process which is ended loses none."""
    if path := os.environ.get(LOG):
        with Path(path).open("a") as file:
            print(json.dumps({"subject": str(subject), **facts}), file=file)


def _check_memory(subject: Subject, device: jax.Device) -> None:
    """XLA's allocator would wait for ten seconds, and log at length, before it gave up."""
    statistics = device.memory_stats() or {}
    free = statistics.get("bytes_limit", math.inf) - statistics.get("bytes_in_use", 0)
    if free < rig.bytes_needed(subject):
        raise CannotMeasureError("the device has too little free memory")
