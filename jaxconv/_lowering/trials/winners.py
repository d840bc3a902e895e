"""Which winner belongs to a task."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxlib

from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._runtime import store
from jaxconv._runtime.backend import Backend


def as_timed(task: Task, backend: Backend, devices: int = 1) -> Task:
    """It has one batch axis, so that `vmap` and several batch axes share a winner.

    On a GPU it is one device's share of the batch, and it keeps its epilogue, which is free in our
    kernels and can double XLA's time.
    """
    task, batch = task.with_plain_filter(), math.prod(task.batch_axes)
    if not backend.is_cuda:
        return task.with_leading_axes(task.replicas, (batch,)).plain(task.pass_)
    # The user's own factors might overflow a trial's result.
    alpha, beta = 1.0 + (task.epilogue.alpha != 1), float(task.epilogue.beta != 0)
    epilogue = dataclasses.replace(task.epilogue, alpha=alpha, beta=beta)
    share = task.with_leading_axes(task.replicas, (batch // task.shards(devices),))
    return share.with_epilogue(epilogue)


def key(task: Task, backend: Backend, device: Any) -> store.Key:
    return store.Key(backend.describe(device), _build(backend), str(task))


def stored(task: Task, backend: Backend, device: Any) -> store.Winner | None:
    winners = store.winners()
    winner = winners.get(key(task, backend, device)) if winners else None
    if winner is None:
        return None
    known = {None, "xla", *(each.full_name for each in coverage.eligible(task, backend, device))}
    for name in {winner.algorithm, winner.native} - known:
        warnings.warn(
            f"{store.path()} names {name!r} for {task}, which it cannot run; the entry is ignored",
            stacklevel=2,
        )
        return None
    return winner


@functools.cache
def _build(backend: Backend) -> str:
    """Names the very kernels that were timed: ours, and XLA's."""
    with Path(str(backend.module.__file__)).open("rb") as library:
        digest = hashlib.file_digest(library, "sha256").hexdigest()
    return f"kernels {digest[:16]}, jaxlib {jaxlib.__version__}"


_noted: contextvars.ContextVar[list[Task] | None] = contextvars.ContextVar("noted", default=None)


@contextlib.contextmanager
def noting_tasks() -> Iterator[list[Task]]:
    """Collects the tasks of the programs that are lowered meanwhile."""
    tasks: list[Task] = []
    token = _noted.set(tasks)
    try:
        yield tasks
    finally:
        _noted.reset(token)


def note(task: Task) -> bool:
    """Whether anyone is collecting."""
    if (noted := _noted.get()) is not None:
        noted.append(task)
    return noted is not None
