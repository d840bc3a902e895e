"""`profile`: where the time of a compiled function goes, kernel by kernel."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax

from jaxconv import _compat
from jaxconv._lowering import labels
from jaxconv._runtime import clock, devices
from jaxconv._tools import explain, timeline, tracing
from jaxconv._tools.count import traffic
from jaxconv._tools.table import Table

_SECONDS = 0.5  # for which the function is run, if these counts allow
_LEAST_RUNS, _MOST_RUNS = 3, 20
_SHOWN_ROWS = 40

_OUTSIDE = "outside kernels"
# A kernel's kind is the first whose pattern is in its name or in its primitive's name.
_KINDS = {
    "convolutions": r"conv(?!ert)|fprop|dgrad|wgrad|causal",
    "matrix products": r"dot|gemm|matmul",
    "pooling": r"pool|reduce_window|select_and_scatter",
    "copies and transposes": r"^(wrapped_)?(copy|transpose|bitcast|concatenate|pad|slice|reverse)",
    "other arithmetic": r"",
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel of a profile. Its figures are for one call of the function, or for a whole block.

    Attributes:
        name: Its name in the model, or else its line of source.
        operation: Its pass and what is fused into that, or XLA's name for it.
        shapes: Its shapes and geometry.
        algorithm: Ours, or "xla".
        calls: How often it ran.
        seconds: Its time. Kernels that run side by side share theirs.
        flops: Those of a convolution of ours, and otherwise zero.
        bytes: Those of its operands and its results.
        kind: Its kind of work, such as "convolutions" or "matrix products".
    """

    name: str
    operation: str
    shapes: str
    algorithm: str
    calls: float
    seconds: float
    flops: float
    bytes: float
    kind: str

    @property
    def rate(self) -> str:
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        return f"{amount / max(self.seconds, 1e-9) / 1e9:.1f} {unit}"


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Table):
    """The kernels of a function as its `rows`, the slowest first, and the `seconds` of a call."""

    rows: tuple[Kernel, ...]
    seconds: float

    @property
    def totals(self) -> dict[str, float]:
        """The seconds by kind of work. With those outside any kernel, they add up to `seconds`."""
        totals = {kind: sum(k.seconds for k in self.rows if k.kind == kind) for kind in _KINDS}
        totals[_OUTSIDE] = max(self.seconds - sum(totals.values()), 0)
        return dict(sorted(filter(lambda pair: pair[1], totals.items()), key=lambda pair: -pair[1]))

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
            f"It takes {1e3 * self.seconds:.3f} ms in all. Our {len(ours)} kernels take "
            f"{total(ours)}, and XLA's {len(xlas)} take {total(xlas)}. By kind of work:",
            *(
                f"{1e3 * seconds:12.3f} ms {seconds / self.seconds:4.0%}  {kind}"
                for kind, seconds in self.totals.items()
            ),
        ]


@overload
def profile() -> contextlib.AbstractContextManager[Profile]: ...
@overload
def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile: ...
def profile(*args: Any, **kwargs: Any) -> Any:
    """Shows the kernels that a function runs, by time, and the totals by kind of work.

    `profile(fn, *args, **kwargs)` traces the call as one program, runs that several times, and
    returns the table. The arguments are neither changed nor donated.

    `with profile() as table:` traces nothing. It profiles whatever runs inside, such as Keras's
    `fit`, and fills in the table when the block ends. Compiling counts as time outside kernels.

    XLA's kernels are listed too. The work is timed as it stands, so call `enable` first.

    Examples:
        >>> found = profile(conv, jnp.ones((2, 16, 8)), jnp.ones((5, 8, 8)))  # doctest: +ELLIPSIS
        name...
        >>> sum(each.flops for each in found.rows)
        20480.0
    """
    if not args and kwargs:
        raise TypeError("profile takes a function before its arguments, or no arguments at all")
    return _of_call(tracing.Call("profile", args[0], args[1:], kwargs)) if args else _of_block()


def _of_call(call: tracing.Call) -> Profile:
    call.put_on_device()
    lowered = call.traced().lower()
    # The persistent cache ignores names, so its program might have those of another model.
    with _compat.names_in_cache_keys():
        compiled = lowered.compile()

    def timed(count: int) -> list[float]:
        return clock.host_seconds(lambda: compiled(call.arrays), count)

    count = min(max(int(_SECONDS / min(timed(2))), _LEAST_RUNS), _MOST_RUNS)
    with timeline.recording() as recorded:
        timed(count)
    programs = [traffic.by_name(compiled.as_text() or "")]
    found = _profile(recorded, count, lambda _: programs, call.device)
    found.show()
    return found


@contextlib.contextmanager
def _of_block() -> Iterator[Profile]:
    def finish_queued_work() -> None:
        jax.block_until_ready([each for each in jax.live_arrays() if not each.is_deleted()])

    table, device = Profile((), 0.0), devices.device_of(None)
    finish_queued_work()
    with timeline.recording() as recorded:
        yield table
        finish_queued_work()
    names = {each.instruction.module for each in recorded.runs}
    programs = collections.defaultdict(list)
    for module in _compat.live_modules(device):
        if module.name in names:
            programs[module.name].append(traffic.by_name(module.to_string()))
    vars(table).update(vars(_profile(recorded, 1, programs.__getitem__, device)))
    table.show()


Program = dict[str, traffic.Launch]


def _profile(
    recorded: timeline.Timeline,
    count: int,
    programs_named: Callable[[str], Sequence[Program]],
    device: Any,
) -> Profile:
    """Of one of `count` equal calls."""
    calls = collections.Counter(each.instruction for each in recorded.runs)
    launches = _launches(list(calls), programs_named)
    runs = [each for each in recorded.runs if not launches[each.instruction].is_control_flow]
    rows = (
        _kernel(each.name, launches[each], calls[each] / count, seconds / count, device)
        for each, seconds in timeline.shared_out(runs).items()
    )
    return Profile(tuple(sorted(rows, key=lambda each: -each.seconds)), recorded.seconds / count)


def _launches(
    instructions: Sequence[timeline.Instruction], programs_named: Callable[[str], Sequence[Program]]
) -> dict[timeline.Instruction, traffic.Launch]:
    """Where a program is gone, or has namesakes that differ, we know only the names."""
    by_program = collections.defaultdict(list)
    for each in instructions:
        by_program[each.module, each.program].append(each)
    found = {}
    for (module, _), own in by_program.items():
        fitting = [p for p in programs_named(module) if all(each.name in p for each in own)]
        for each in own:
            known = {program[each.name] for program in fitting}
            unknown = traffic.Launch(traffic.without_number(each.name), "", 0)
            found[each] = known.pop() if len(known) == 1 else unknown
    return found


def _kernel(name: str, launch: traffic.Launch, calls: float, seconds: float, device: Any) -> Kernel:
    scopes, _, primitive = launch.origin.rpartition("/")
    label = labels.lowered(primitive or traffic.without_number(name)) if launch.is_ours else None
    algorithm = "jaxconv" if launch.is_ours else "xla"
    if label is None:
        result = re.sub(r"\{.*?\}", "", launch.result)
        label = labels.Label(labels.layer(scopes, None), traffic.without_number(name), result, None)
    if label.task:
        algorithm = label.algorithm or explain.choice(label.task, device, 1).algorithm
    words = label.operation if launch.is_ours else f"{name} {launch.kind} {primitive}"
    kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, words))
    amounts = calls * label.flops, calls * launch.bytes
    return Kernel(*label[:3], algorithm, calls, seconds, *amounts, kind)
