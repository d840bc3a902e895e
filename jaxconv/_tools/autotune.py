"""`autotune`: finds a function's convolutions, and keeps the fastest sound way to run each pass."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxconv._core.problem import Pass
from jaxconv._core.task import Task
from jaxconv._lowering.trials import trial, winners
from jaxconv._lowering.trials.subjects import PassSubject
from jaxconv._runtime import backends, store
from jaxconv._tools import tracing


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The winner for one pass.

    Attributes:
        problem: The pass, as the file of winners names it.
        algorithm: The winner.
        seconds: The time of one call, by candidate. For a known winner, only its own.
        dropped: The candidates that failed or broke a numerical promise, and how.
    """

    problem: str
    algorithm: str
    seconds: dict[str, float]
    dropped: dict[str, str]

    def __str__(self) -> str:
        return f"{self.problem}: {self.algorithm}, {1e6 * self.seconds[self.algorithm]:.0f} us"


def autotune(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Tuned]:
    """Times every algorithm, and XLA, on each pass of each convolution in `fn(*args, **kwargs)`.

    `fn` is only traced, so arrays may be `jax.ShapeDtypeStruct`s. From then on `algorithm="auto"`
    runs the winners, in this process and, through a file in the cache folder, in later ones. That
    can change the rounding of results. Passes that have a winner are not timed again, but
    `retune` times them all.

    Examples:
        >>> tuned = autotune(conv, jnp.ones((2, 16, 8)), jnp.ones((5, 8, 8)))
        >>> [each.problem.split()[0] for each in tuned]
        ['fprop', 'dgrad', 'wgrad']
    """
    return _autotune(fn, args, kwargs, again=False)


def retune(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Tuned]:
    """As `autotune`, but it times every pass again, and replaces the winners that it had."""
    return _autotune(fn, args, kwargs, again=True)


def _autotune(fn: Any, args: Any, kwargs: Any, again: bool) -> list[Tuned]:
    tasks, device = _find_tasks(fn, args, kwargs)
    backend = backends.for_device(device)
    if not tasks or backend is None:
        warnings.warn(
            "autotune found nothing to tune: fn has no convolution of jaxconv's with "
            "algorithm='auto' or 'native' that its kernels cover. For lax's, pass "
            "jaxconv.accelerate(fn)",
            stacklevel=3,
        )
        return []

    subjects = {str(each): each for each in (PassSubject.of(task, backend) for task in tasks)}
    known = {each: None if again else winners.stored(each, device) for each in subjects.values()}
    progress = tqdm(known.items(), "jaxconv.autotune", unit="pass", disable=all(known.values()))
    try:
        return [
            Tuned(str(subject), winner.algorithm, {winner.algorithm: winner.seconds}, {})
            if winner
            else _tune(subject, device)
            for subject, winner in progress
        ]
    finally:
        jax.clear_caches()  # or functions that have run already would keep their algorithms


def _find_tasks(fn: Any, args: Any, kwargs: Any) -> tuple[list[Task], Any]:
    """Lowers the call, since only then have all transformations had their say."""
    call = tracing.Call("autotune", fn, args, kwargs)
    with winners.noting_tasks() as found:
        call.traced().lower()
    tasks = [
        each
        for task in found
        for each in (task if pass_ is task.pass_ else task.plain(pass_) for pass_ in Pass)
        if each.pass_ is task.pass_ or task.dtype != np.int8  # which has no gradients
    ]
    return tasks, call.device


def _tune(subject: PassSubject, device: Any) -> Tuned:
    costs = subject.candidates(device)
    outcome = trial.run(subject, device, [*costs, "xla"], judge="direct")
    outcome.warn_of_dropped(subject)
    if not outcome.seconds:
        raise RuntimeError(f"no algorithm gave a sound result for {subject}: {outcome.dropped}")
    winner = outcome.winner(min(costs, key=costs.__getitem__))
    store.remember(winners.key(subject, device), winner)
    return Tuned(str(subject), winner.algorithm, outcome.seconds, outcome.dropped)
