"""`profile`: where the time of a compiled function goes, kernel by kernel."""

import collections
import dataclasses
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxconv import _compat
from jaxconv._lowering import labels
from jaxconv._tools import tracing
from jaxconv._tools.count import traffic
from jaxconv._tools.explain import choice
from jaxconv._tools.table import Table

_SECONDS = 0.5  # for which the function is run, if these counts allow
_LEAST_RUNS, _MOST_RUNS = 3, 20
_SHOWN_ROWS = 40


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel of a profile. Its figures are for one call of the function.

    Attributes:
        name: Its name in the model, or else its line of source.
        operation: Its pass and what is fused into that, or XLA's name for it.
        shapes: Its shapes and geometry.
        algorithm: Ours, or "xla".
        calls: How often it ran.
        seconds: Its time.
        flops: Those of a convolution of ours, and otherwise zero.
        bytes: Those of its operands and its results.
    """

    name: str
    operation: str
    shapes: str
    algorithm: str
    calls: float
    seconds: float
    flops: float
    bytes: float

    @property
    def rate(self) -> str:
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        return f"{amount / max(self.seconds, 1e-9) / 1e9:.1f} {unit}"


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Table):
    """The kernels of a function as its `rows`, the slowest first, and the `seconds` of a call."""

    rows: tuple[Kernel, ...]
    seconds: float

    def cells(self) -> list[tuple[str, ...]]:
        rows = (
            (k.name, k.operation, k.shapes, k.algorithm, f"{1e3 * k.seconds:.3f}", k.rate)
            for k in self.rows[:_SHOWN_ROWS]
        )
        return [("name", "operation", "shapes", "runs", "ms", "rate"), *rows]

    def notes(self) -> list[str]:
        def total(rows: Any) -> str:
            return f"{1e3 * sum(each.seconds for each in rows):.3f} ms"

        hidden = self.rows[_SHOWN_ROWS:]
        ours, xlas = ([k for k in self.rows if (k.algorithm == "xla") == x] for x in (False, True))
        return [
            *[f"{len(hidden)} more kernels take {total(hidden)}."] * bool(hidden),
            f"A call takes {1e3 * self.seconds:.3f} ms. Our {len(ours)} kernels take "
            f"{total(ours)}, and XLA's {len(xlas)} take {total(xlas)}. Some run side by side.",
        ]


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs `fn(*args, **kwargs)` as one program, and shows and returns its kernels by time.

    XLA's kernels are among them. The function runs several times, and its arguments are neither
    changed nor donated. It is timed as it stands, so call `enable` first.

    Examples:
        >>> found = profile(conv, jnp.ones((2, 16, 8)), jnp.ones((5, 8, 8)))  # doctest: +ELLIPSIS
        name...
        >>> sum(each.flops for each in found.rows)
        20480.0
    """
    call, arrays, device = tracing.of_its_arrays("profile", fn, args, kwargs)
    if any(isinstance(each, jax.ShapeDtypeStruct) for each in arrays.values()):
        raise TypeError("profile runs fn, so it needs arrays and not shapes. `report` takes shapes")
    arrays = {i: a if isinstance(a, jax.Array) else jax.device_put(a) for i, a in arrays.items()}
    with labels.noting() as known:
        lowered = jax.jit(call).lower(arrays)
    # The persistent cache ignores names, so its program might have those of another model.
    with _compat.names_in_cache_keys():
        compiled = lowered.compile()

    def seconds_of_a_run() -> float:
        start = time.perf_counter()
        jax.block_until_ready(compiled(arrays))
        return time.perf_counter() - start

    runs = min(
        max(int(_SECONDS / min(seconds_of_a_run(), seconds_of_a_run())), _LEAST_RUNS), _MOST_RUNS
    )
    times: list[float] = []
    events = traced_events(lambda: times.extend(seconds_of_a_run() for _ in range(runs)))
    kernels = _kernels(events, runs, compiled.as_text() or "", known, device)
    found = Profile(
        tuple(sorted(kernels, key=lambda each: -each.seconds)), sorted(times)[runs // 2]
    )
    found.show()
    return found


def traced_events(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name of the instruction and the seconds, for each kernel that runs meanwhile."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(file))
    lines = [(plane.name, line) for plane in data.planes for line in plane.lines]
    streams = [each for plane, each in lines if "GPU" in plane and each.name.startswith("Stream")]
    events = (event for line in streams or [each for _, each in lines] for event in line.events)
    # jaxlib warns of a type of its own here, and aborts if warnings are errors.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        named = [(dict(each.stats).get("hlo_op"), each.duration_ns / 1e9) for each in events]
    return [(instruction, seconds) for instruction, seconds in named if instruction]


def _kernels(
    events: list[tuple[str, float]],
    runs: int,
    text: str,
    known: Mapping[str, labels.Label],
    device: Any,
) -> Iterator[Kernel]:
    launches, times = traffic.by_name(text), collections.defaultdict(list)
    for instruction, seconds in events:
        if instruction in launches and not launches[instruction].is_control_flow:
            times[instruction].append(seconds)
    for instruction, own in times.items():
        launch, calls = launches[instruction], len(own) / runs
        scopes, _, last = launch.origin.rpartition("/")
        label, algorithm = known.get(last), "jaxconv" if launch.is_ours else "xla"
        if label is None or not launch.is_ours:
            kind = re.sub(r"(\.\d+|\.clone)+$", "", instruction)
            result = re.sub(r"\{.*?\}", "", launch.result)
            label = labels.Label(labels.layer(scopes, None), kind, result, None)
        if label.task:
            algorithm = label.algorithm or choice(label.task, device, 1).algorithm
        yield Kernel(
            *label[:3], algorithm, calls, sum(own) / runs, calls * label.flops, calls * launch.bytes
        )
