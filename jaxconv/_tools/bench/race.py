"""Races programs under `enable` against stock JAX, in time, in memory and in time to compile."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxconv._rewrite import hook
from jaxconv._runtime import backends, clock, memory

_TURNS, _TURN_SECONDS = 11, 0.004
_MOST_SECONDS = 1.0  # for all turns of one program


class Figures(NamedTuple):
    seconds: float
    temporary_bytes: int
    compile_seconds: float


# Ours may be stock's times the first of these, plus the second.
_ALLOWED = {"temporary_bytes": (1.5, 16 << 20), "compile_seconds": (1.5, 0.5)}
_ALLOWED_TIME, _NOISE_SECONDS = 1.2, 20e-6


class Race(NamedTuple):
    stock: Figures
    ours: Figures

    @property
    def ratio(self) -> float:
        """Of our time to stock's. A loss that is too small to matter counts as a tie."""
        is_negligible = 0 < self.ours.seconds - self.stock.seconds < _NOISE_SECONDS
        return 1 if is_negligible else self.ours.seconds / self.stock.seconds

    @property
    def faults(self) -> list[str]:
        """The figures that are over their limits."""
        return ["seconds"] * (self.ratio > _ALLOWED_TIME) + [
            name
            for name, (times, plus) in _ALLOWED.items()
            if getattr(self.ours, name) > times * getattr(self.stock, name) + plus
        ]


def run(function: Callable[..., Any], arguments: Sequence[Any], checks: bool = True) -> Race | None:
    """None if the two programs are the same. If it `checks`, their results must agree."""
    memory.keep_memory()
    arguments = jax.device_put(arguments)
    traced = jax.jit(function).trace(*arguments)

    def lowered(algorithm: str) -> Any:
        with hook.rerouting(algorithm):
            return traced.lower()

    lowerings, lowering_seconds = zip(*map(_timed(lowered), (hook.STOCK, "auto")), strict=True)
    if len({each.as_text() for each in lowerings}) == 1:
        return None
    programs, seconds = zip(*map(_timed(lambda each: each.compile()), lowerings), strict=True)
    calls = [functools.partial(each, *arguments) for each in programs]
    for a, b in zip(*(jax.tree.leaves(call()) for call in calls if checks), strict=True):
        np.testing.assert_allclose(b, a, 0, 1e-3 * np.abs(a).max())
    sizes = (each.memory_analysis().temp_size_in_bytes for each in programs)
    found = Race(*map(Figures, alternated(calls), sizes, np.add(lowering_seconds, seconds)))
    if found.ratio <= _ALLOWED_TIME:
        return found
    # Among so many short races, some are lost by chance. A longer one settles that.
    times = alternated(calls, 4 * _TURNS)
    return Race(*(each._replace(seconds=t) for each, t in zip(found, times, strict=True)))


def alternated(calls: Sequence[Callable[[], Any]], turns: int = _TURNS) -> list[float]:
    """The time of each. They take turns, and each goes by its median ratio to the first."""
    firsts = [min(clock.host_seconds(each, 2)) for each in calls]
    repeat = int(np.clip(_TURN_SECONDS / firsts[0], 1, 100))
    turns = int(np.clip(_MOST_SECONDS / sum(firsts), 3, turns))
    times = np.array(
        [[np.median(clock.host_seconds(each, repeat)) for each in calls] for _ in range(turns)]
    )
    return list(map(float, np.median(times[:, 0]) * np.median(times / times[:, :1], 0)))


def _timed(function: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, float]]:
    def timed(argument: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        return function(argument), time.perf_counter() - start

    return timed


class Table:
    """Prints each race as it ends."""

    def __init__(self) -> None:
        self._races: dict[str, Race | None] = {}
        titles = "".join(f"{each:>16}" for each in ("temporary MiB", "compiling, s"))
        print(f"{backends.CPU.describe()}\n{'':<44}{'stock, ms':>10}{'our time':>10}{titles}")

    def add(self, name: str, race: Race | None, is_shown: bool = True) -> None:
        self._races[name] = race
        if not is_shown:
            return
        if race is None:
            print(f"{name:<44}{'stays in lax':>20}")
            return
        times = f"{1e3 * race.stock.seconds:10.3f}{race.ours.seconds / race.stock.seconds:9.2f}x"
        sizes = "".join(f"{each.temporary_bytes / 2**20:8.1f}" for each in race)
        waits = "".join(f"{each.compile_seconds:8.2f}" for each in race)
        over = f"  over: {', '.join(race.faults)}" * bool(race.faults)
        print(f"{name:<44}{times}{sizes}{waits}{over}", flush=True)

    def close(self) -> int:
        """Returns how many programs are over a limit."""
        ratios = {name: race.ratio if race else 1 for name, race in self._races.items()}
        mean = statistics.geometric_mean(ratios.values())
        worst, most = max(ratios.items(), key=lambda pair: pair[1])
        print(f"The geometric mean is {mean:.2f}x, and the worst is {worst} at {most:.2f}x.")
        faults = [race.faults for race in self._races.values() if race and race.faults]
        counts = (f"{sum(name in each for each in faults)} in {name}" for name in Figures._fields)
        print(f"Of {len(ratios)} programs, {len(faults)} are over a limit: {', '.join(counts)}.")
        return len(faults)
