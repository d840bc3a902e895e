"""`compare`: what `enable` does to the time, the memory and the results of one function."""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array

from jaxconv._lowering import xla
from jaxconv._rewrite import hook
from jaxconv._rewrite.emit import audit
from jaxconv._rewrite.fused import Original
from jaxconv._runtime import clock, memory
from jaxconv._tools import closeness, tracing
from jaxconv._tools.table import Table

_TURNS, _TURN_SECONDS, _ENOUGH_SECONDS = 5, 0.1, 3.0  # of each side
_SHOWN_RESULTS = 8
_VALUES_PER_KINK = 100_000  # Rounding takes at most about one of so many across a kink.


@dataclasses.dataclass(frozen=True)
class Side:
    """What the function costs in stock JAX, or under `enable`.

    Attributes:
        seconds: The median time of a call.
        first_seconds: The time to the first result, with tracing and compiling.
        temporary_bytes: What XLA allocates for a call, beside its arguments and its results.
    """

    seconds: float
    first_seconds: float
    temporary_bytes: int


@dataclasses.dataclass(frozen=True)
class Difference:
    """How far one result is from stock JAX's.

    Attributes:
        name: Its path among the results, or among the arguments that the function changes.
        error: The largest difference, as a share of the largest magnitude in stock JAX's result.
        is_rounding: Whether rounding explains that. It does if rounding the arguments would move
            stock JAX's own result about as far.
    """

    name: str
    error: float
    is_rounding: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Table):
    """What `compare` prints.

    Attributes:
        stock: The costs in stock JAX.
        ours: The costs under `enable`.
        rows: One for each result.
        culprit: If a result is off by more than rounding, the first call of ours that disagrees
            with its own equations. It is None if there is no such result, or no such call.
    """

    stock: Side
    ours: Side
    rows: tuple[Difference, ...]
    culprit: str | None

    @property
    def speedup(self) -> float:
        return self.stock.seconds / self.ours.seconds

    @property
    def agrees(self) -> bool:
        """Whether rounding explains every difference."""
        return all(each.is_rounding for each in self.rows)

    def cells(self) -> list[tuple[str, ...]]:
        def costs(name: str, field: str, unit: float) -> tuple[str, ...]:
            return name, *(f"{getattr(s, field) / unit:.3f}" for s in (self.stock, self.ours))

        def difference(row: Difference) -> tuple[str, ...]:
            remark = "" if row.is_rounding else ", more than rounding"
            return row.name, "", f"off by {row.error:.1e}{remark}"

        worst = sorted(self.rows, key=lambda each: (each.is_rounding, -each.error))
        return [
            ("", "stock JAX", "jaxconv"),
            costs("ms for a call", "seconds", 1e-3),
            costs("s to the first result", "first_seconds", 1),
            costs("MiB of temporary memory", "temporary_bytes", 2**20),
            *map(difference, worst[:_SHOWN_RESULTS]),
        ]

    def notes(self) -> list[str]:
        hidden = len(self.rows) - _SHOWN_RESULTS
        if self.agrees:
            verdict = "Rounding explains every difference."
        elif self.culprit:
            verdict = f"The first call that disagrees with its own equations is {self.culprit}."
        else:
            verdict = "No call of jaxconv's disagrees with its own equations, so the function "
            verdict += "magnifies their rounding."
        return [
            *([f"{hidden} more results are no further off."] if hidden > 0 else []),
            f"With jaxconv it runs {self.speedup:.2f} times as fast. {verdict}",
        ]


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)` in stock JAX and under `enable`, and shows and returns the two.

    Each side is compiled as one program, and they take turns. If a result is off by more than
    rounding, every call of ours is checked against the equations that it replaced. The arguments
    are neither changed nor donated, and `enable` is left as it was.

    Examples:
        >>> found = compare(jnp.convolve, jnp.ones(999), jnp.ones(9))  # doctest: +ELLIPSIS
        <BLANKLINE>...
        >>> found.agrees
        True
    """
    call = tracing.Call("compare", fn, args, kwargs)
    call.put_on_device()
    algorithm = xla.rerouting.value or "auto"
    stock, ours = sides = [_Contender(call, each) for each in (None, algorithm)]
    for _ in range(_TURNS):
        for each in sides:
            each.take_turn()

    share = closeness.rounding_share(stock.eqns, call.device.platform != "cpu")
    moved = stock.run(jax.tree.map(functools.partial(_nudged_in_place, share=share), call.arrays))
    rows = tuple(
        Difference(
            name,
            closeness.error(a, b),
            closeness.is_rounding(a, b, c, share) or closeness.is_noise(a, b, c),
        )
        for name, a, b, c in zip(call.names, ours.results, stock.results, moved, strict=True)
    )
    culprit = (
        None if all(each.is_rounding for each in rows) else _first_to_disagree(call, algorithm)
    )
    found = Comparison(stock.costs(), ours.costs(), rows, culprit)
    found.show()
    return found


def _nudged_in_place(array: Array, share: float) -> Array:
    """A compiled program insists on its arguments' shardings."""
    if not jax.numpy.issubdtype(array.dtype, jax.numpy.inexact) or array.weak_type:
        return array
    return jax.device_put(closeness.nudged(jax.device_get(array), share), array.sharding)


class _Contender:
    """Without an algorithm, it is stock JAX."""

    def __init__(self, call: tracing.Call, algorithm: str | None) -> None:
        self._arrays, self._algorithm = call.arrays, algorithm
        self._times: list[float] = []
        start = time.perf_counter()
        with self._settings():
            traced = call.traced()
            self.eqns, self._compiled = traced.jaxpr.eqns, traced.lower().compile()
        self.results = self.run(call.arrays)
        self._first_seconds = time.perf_counter() - start

    def run(self, arrays: dict[int, Array]) -> list[Array]:
        with self._settings():
            return list(jax.block_until_ready(self._compiled(arrays)))

    def take_turn(self) -> None:
        """The first call of a turn is not counted, since it finds no kept memory."""
        if sum(self._times) < _ENOUGH_SECONDS:
            with self._settings():
                step = functools.partial(self._compiled, self._arrays)
                (first,) = clock.host_seconds(step, 1)
                self._times += clock.host_seconds(step, max(int(_TURN_SECONDS / first), 1))

    def costs(self) -> Side:
        temporary = self._compiled.memory_analysis().temp_size_in_bytes
        return Side(statistics.median(self._times), self._first_seconds, temporary)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with hook.rerouting(self._algorithm or hook.STOCK), memory.keeping(bool(self._algorithm)):
            yield


def _first_to_disagree(call: tracing.Call, algorithm: str) -> str | None:
    """Each call is given its real operands, so a wrong result further up cannot mislead it."""
    names: list[str] = []
    wrong: set[int] = set()

    def check(name: str, original: Original, operands: Any, results: Sequence[Array]) -> None:
        share = closeness.rounding_share(original.eqns, call.device.platform != "cpu")
        kinks = max(each.size for each in (*operands, *results)) // _VALUES_PER_KINK
        number = len(names)
        names.append(name)

        def judge(*versions: Any) -> None:
            if not all(
                closeness.is_rounding(a, b, c, share, kinks)
                for a, b, c in zip(*versions, strict=True)
            ):
                wrong.add(number)

        moved = original.run(*(closeness.nudged(each, share) for each in operands))
        jax.debug.callback(judge, list(results), original.run(*operands), moved)

    with hook.rerouting(algorithm), audit.auditor(check):
        jax.block_until_ready(call.traced().lower().compile()(call.arrays))
        jax.effects_barrier()
    return names[min(wrong)] if wrong else None
