"""Reads JAX's profiler, and shares the time that has passed among the kernels that ran."""

import collections
import contextlib
import dataclasses
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Instruction(NamedTuple):
    module: str
    program: int
    name: str


class Run(NamedTuple):
    """One run of an instruction. Its times are in seconds."""

    instruction: Instruction
    start: float
    returned: float
    end: float  # On the CPU, XLA's matrix products and loops go on after their call has returned.


@dataclasses.dataclass
class Timeline:
    runs: list[Run] = dataclasses.field(default_factory=list)
    seconds: float = 0.0


@contextlib.contextmanager
def recording() -> Iterator[Timeline]:
    """It is filled in when the block ends."""
    timeline, options = Timeline(), jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter()
            yield timeline
            timeline.seconds = time.perf_counter() - start
        (file,) = Path(folder).rglob("*.xplane.pb")
        timeline.runs = _runs_in(jax.profiler.ProfileData.from_file(str(file)))


def _runs_in(data: Any) -> list[Run]:
    lines = [(plane.name, line) for plane in data.planes for line in plane.lines]
    streams = [each for plane, each in lines if "GPU" in plane and each.name.startswith("Stream")]
    events = (event for line in streams or [each for _, each in lines] for event in line.events)
    # jaxlib warns of a type of its own here, and aborts if warnings are errors.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        listed = [(e.start_ns / 1e9, e.end_ns / 1e9, dict(e.stats)) for e in events]
    # The event that ends an instruction is the consumer of the one that produced it.
    ends = {stats["_c"]: start for start, _, stats in listed if "_c" in stats}
    return [
        Run(
            Instruction(stats.get("hlo_module", ""), stats.get("program_id", 0), stats["hlo_op"]),
            start,
            end,
            max(end, ends.get(stats.get("_p"), end)),
        )
        for start, end, stats in listed
        if stats.get("hlo_op")
    ]


def shared_out(runs: Sequence[Run]) -> dict[Instruction, float]:
    """Each moment goes in equal parts to the kernels that are being called.

    If none is, it goes to the last that has not ended. An end is noted only after the kernels that
    waited for it have run, so those must come first.
    """
    moments = sorted(
        (moment, stage, number)
        for number, run in enumerate(runs)
        for stage, moment in enumerate((run.start, run.returned, run.end))
    )
    seconds: dict[Instruction, float] = collections.defaultdict(float)
    called: dict[int, None] = {}
    unfinished: dict[int, None] = {}
    before = 0.0
    for moment, stage, number in moments:
        busy = list(called) or list(unfinished)[-1:]
        for each in busy:
            seconds[runs[each].instruction] += (moment - before) / len(busy)
        before = moment
        if stage == 0:
            called[number] = unfinished[number] = None
        else:
            del (called if stage == 1 else unfinished)[number]
    return seconds
