"""Which winner belongs to a subject."""

import contextlib
import contextvars
import functools
import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxlib

from jaxconv._core.task import Task
from jaxconv._lowering.generated import code
from jaxconv._lowering.trials.subjects import Subject
from jaxconv._runtime import store
from jaxconv._runtime.backend import Backend


def key(subject: Subject, device: Any) -> store.Key:
    return store.Key(subject.backend.describe(device), _build(subject.backend), str(subject))


def stored(subject: Subject, device: Any) -> store.Winner | None:
    winners = store.winners()
    winner = winners.get(key(subject, device)) if winners else None
    if winner is None:
        return None
    for name in {winner.algorithm, winner.native} - {None, "xla", *subject.able(device)}:
        warnings.warn(
            f"{store.path()} names {name!r} for {subject}, which it cannot run; "
            "the entry is ignored",
            stacklevel=2,
        )
        return None
    return winner


@functools.cache
def _build(backend: Backend) -> str:
    """Names the very kernels that were timed: ours, and XLA's."""
    with Path(str(backend.module.__file__)).open("rb") as library:
        digest = hashlib.file_digest(library, "sha256")
    if backend.is_cuda and not code.refusal(backend):
        digest.update(backend.compiler().identity.encode())
    return f"kernels {digest.hexdigest()[:16]}, jaxlib {jaxlib.__version__}"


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


def note(*tasks: Task) -> bool:
    """Whether anyone is collecting."""
    if (noted := _noted.get()) is not None:
        noted += tasks
    return noted is not None
